// xterm.js, which is loaded only for a terminal, fitted to a policy that allows no inline style.

import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";

const create = document.createElement.bind(document);
const sheets = new Map<CSSStyleSheet, Element>();

/** It stands in for a `style` element, which the policy refuses, and has a constructed sheet, which it allows. */
function styleElement(): HTMLElement {
  const [element, sheet] = [create("template"), new CSSStyleSheet()];
  sheets.set(sheet, element);
  document.adoptedStyleSheets = [...sheets.keys()];
  return Object.defineProperty(element, "textContent", { set: (css: string) => sheet.replaceSync(css) });
}

/** A cell's own colour goes through the CSSOM for the same reason. */
function setCellAttribute(this: HTMLElement, name: string, value: string): void {
  if (name === "style") this.style.cssText = value;
  else HTMLElement.prototype.setAttribute.call(this, name, value);
}

// Only xterm.js makes these two this way. Preact gives a namespace.
document.createElement = (tag: string) =>
  tag === "style" ? styleElement() : Object.assign(create(tag), tag === "span" && { setAttribute: setCellAttribute });

export function open(box: HTMLElement, signal: AbortSignal): Terminal {
  const terminal = new Terminal({
    fontFamily: getComputedStyle(box).fontFamily,
    fontSize: 13,
    scrollback: 5000,
    theme: { background: "#101512" },
    // A guest's link could say one address and lead to another.
    linkHandler: { activate: () => undefined },
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(box);
  fit.fit();
  const sizes = new ResizeObserver(() => box.offsetWidth && fit.fit());
  sizes.observe(box);
  signal.addEventListener("abort", () => {
    sizes.disconnect();
    terminal.dispose();
    sheets.forEach((element, sheet) => element.isConnected || sheets.delete(sheet));
  });
  return terminal;
}
