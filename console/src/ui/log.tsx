// A program's output. It keeps to the end, unless the reader has scrolled up.

import type { VNode } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";

/** Colours and the like, which would only clutter it as escapes. */
const STYLES = new RegExp(`${String.fromCharCode(27)}\\[[0-9;]*[mK]`, "g");

export function Log({ children }: { children: string }): VNode {
  const [box, isAtEnd] = [useRef<HTMLPreElement>(null), useRef(true)];
  useLayoutEffect(() => {
    if (isAtEnd.current) box.current?.scrollTo(0, box.current.scrollHeight);
  }, [children]);
  const note = ({ currentTarget: it }: { currentTarget: HTMLElement }) =>
    (isAtEnd.current = it.scrollHeight - it.scrollTop - it.clientHeight < 40);
  return (
    <pre class="log" ref={box} tabIndex={0} aria-label="Log" onScroll={note}>
      {children.replace(STYLES, "").replace(/\r\n?/g, "\n")}
    </pre>
  );
}
