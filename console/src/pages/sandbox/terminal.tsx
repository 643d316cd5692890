// The terminal's tab.

import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { messageOf } from "../../api/client";
import { runShell, type Kept } from "./shell";

export function Terminal({ id, shell, isShown }: { id: string; shell: Kept; isShown: boolean }): VNode {
  const [box, note] = [useRef<HTMLDivElement>(null), useRef<HTMLParagraphElement>(null)];
  const [ending, setEnding] = useState<string>();
  const [round, setRound] = useState(0);
  useEffect(() => {
    const running = new AbortController();
    const run = async () => {
      const { open } = await import("./emulator");
      if (!box.current || running.signal.aborted) return;
      const terminal = open(box.current, running.signal);
      // The shell takes Tab and Escape, so the keyboard needs another way out.
      terminal.attachCustomKeyEventHandler((event) => {
        const isLeaving = event.key === "Escape" && event.shiftKey;
        if (isLeaving) note.current?.focus();
        return !isLeaving;
      });
      terminal.focus();
      return `The shell has ended with code ${(await runShell(id, shell, terminal, running.signal)).exit_code}.`;
    };
    setEnding(undefined);
    void run()
      .catch(messageOf)
      .then((text) => running.signal.aborted || setEnding(text));
    return () => running.abort();
  }, [id, round]);
  useEffect(() => box.current?.querySelector("textarea")?.focus(), [isShown]);
  return (
    <div hidden={!isShown}>
      <div class="screen">
        <div ref={box} />
      </div>
      <p class="dim" ref={note} tabIndex={-1} role="status">
        {ending ?? "Shift+Esc leaves the terminal. The shell ends when you leave this sandbox."}{" "}
        {ending && <button onClick={() => setRound(round + 1)}>Start a new shell</button>}
      </p>
    </div>
  );
}
