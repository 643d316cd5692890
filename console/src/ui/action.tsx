// A button that does something. It can ask first, and shows what came of it.

import type { ComponentChildren, VNode } from "preact";
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { messageOf } from "../api/client";
import { acts } from "../api/live";
import { Problem } from "./page";

export type Fields = Record<string, string | undefined>;

interface Props {
  label: string;
  /** Of its dialog. Default: the label. */
  title?: string;
  tone?: "primary" | "danger";
  /** Fields that are left empty are absent. What it returns is shown. */
  run: (fields: Fields) => Promise<VNode | void>;
  /** With these, it asks first. */
  children?: ComponentChildren;
}

function fieldsOf(form: HTMLFormElement): Fields {
  const texts = [...new FormData(form)].map(([name, value]) => [name, typeof value === "string" ? value.trim() : ""]);
  return Object.fromEntries(texts.filter(([, value]) => value)) as Fields;
}

export function Dialog(props: { title: string; onClose: () => void; children: ComponentChildren }): VNode {
  const [dialog, heading] = [useRef<HTMLDialogElement>(null), useId()];
  useLayoutEffect(() => dialog.current?.showModal(), []);
  return (
    <dialog ref={dialog} aria-labelledby={heading} onClose={props.onClose}>
      <h2 id={heading}>{props.title}</h2>
      {props.children}
    </dialog>
  );
}

export const Close = ({ label = "Close" }: { label?: string }): VNode => (
  <button type="button" onClick={(event) => event.currentTarget.closest("dialog")?.close()}>
    {label}
  </button>
);

export function Action({ label, title = label, tone, run, children }: Props): VNode {
  const [state, setState] = useState<{ isAsking?: boolean; isBusy?: boolean; error?: string; result?: VNode }>({});
  const start = async (fields: Fields) => {
    if (state.isBusy) return;
    setState({ isAsking: state.isAsking, isBusy: true });
    try {
      setState({ result: (await run(fields)) ?? undefined });
    } catch (error) {
      setState((now) => ({ isAsking: now.isAsking, error: messageOf(error) }));
    }
    acts.dispatchEvent(new Event("change"));
  };
  const close = () => setState((now) => ({ isBusy: now.isBusy }));
  return (
    <>
      <button
        class={tone}
        aria-busy={state.isBusy}
        onClick={() => (children && !state.isBusy ? setState({ isAsking: true }) : void start({}))}
      >
        {label}
      </button>
      {(state.isAsking || state.error || state.result) && (
        <Dialog title={title} onClose={close}>
          {/* A result's own buttons and forms must not submit this one. */}
          {state.result && <div class="result">{state.result}</div>}
          <form
            onSubmit={(event) => {
              event.preventDefault();
              void start(fieldsOf(event.currentTarget));
            }}
          >
            {state.isAsking && children}
            <Problem>{state.error}</Problem>
            <div class="actions">
              <Close label={state.isAsking && !state.isBusy ? "Cancel" : "Close"} />
              {state.isAsking && (
                <button class={tone ?? "primary"} aria-busy={state.isBusy}>
                  {label}
                </button>
              )}
            </div>
          </form>
        </Dialog>
      )}
    </>
  );
}
