// Light or dark. It follows the system until the user chooses.

import type { VNode } from "preact";

const ITEM = "coppice.theme";

function choose(theme: string): void {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem(ITEM, theme);
}

choose(localStorage.getItem(ITEM) ?? "system");

export const Theme = (): VNode => (
  <select aria-label="Theme" onChange={(event) => choose(event.currentTarget.value)}>
    {["System", "Light", "Dark"].map((name) => (
      <option value={name.toLowerCase()} selected={name.toLowerCase() === document.documentElement.dataset.theme}>
        {name}
      </option>
    ))}
  </select>
);
