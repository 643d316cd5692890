// The inputs of forms and of filters.

import type { InputHTMLAttributes, VNode } from "preact";
import { useId, useLayoutEffect } from "preact/hooks";
import { refine } from "../route";

export const Field = ({ label, ...input }: { label: string } & InputHTMLAttributes<HTMLInputElement>): VNode => (
  <label class={input.type === "checkbox" ? "check" : undefined}>
    <span>{label}</span>
    <input autocomplete="off" autocapitalize="off" spellcheck={false} {...input} />
  </label>
);

export const Choice = ({ label, name, of }: { label: string; name: string; of: string[] }): VNode => (
  <label>
    <span>{label}</span>
    <select name={name}>
      {of.map((it) => (
        <option value={it}>{it}</option>
      ))}
    </select>
  </label>
);

interface FilterProps {
  label: string;
  /** Of its part of the page's query. */
  name: string;
  query: Record<string, string>;
  /** The first stands for no value. */
  of?: string[];
  type?: "search" | "date";
  placeholder?: string;
  /** It applies at each key, and not only on Enter. */
  isInstant?: boolean;
  /** The part of the query that a change makes stale. */
  resets?: string;
}

export function Filter({
  label,
  name,
  query,
  of,
  type = "search",
  placeholder,
  isInstant,
  resets = "page",
}: FilterProps): VNode {
  const id = useId();
  // It follows the address, but never under the user's hands.
  useLayoutEffect(() => {
    const input = document.getElementById(id);
    if (input instanceof HTMLInputElement && input !== document.activeElement) input.value = query[name] ?? "";
  }, [query[name]]);
  const apply = (event: { currentTarget: { value: string } }) =>
    refine({ [name]: event.currentTarget.value.trim(), [resets]: null });
  if (!of) {
    const given = {
      type,
      placeholder,
      onChange: apply,
      onInput: isInstant ? apply : undefined,
    };
    return <Field label={label} id={id} {...given} />;
  }
  return (
    <label>
      <span>{label}</span>
      <select value={query[name] ?? ""} onChange={apply}>
        {of.map((it, at) => (
          <option value={at ? it : ""}>{it}</option>
        ))}
      </select>
    </label>
  );
}
