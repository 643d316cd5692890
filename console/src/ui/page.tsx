// A page's parts, and its states while it has nothing to show.

import type { ComponentChildren, VNode } from "preact";
import { useEffect } from "preact/hooks";
import type { Live } from "../api/live";
import { printable } from "../text";

interface Titled {
  title: string;
  actions?: ComponentChildren;
  children: ComponentChildren;
}

export function Page({ title, status, actions, children }: Titled & { status?: ComponentChildren }): VNode {
  useEffect(() => void (document.title = `${printable(title)} · Coppice`), [title]);
  return (
    <>
      <div class="heading">
        <h1>{title}</h1>
        {status}
        <div class="actions">{actions}</div>
      </div>
      {children}
    </>
  );
}

export const Section = ({ title, actions, children }: Titled): VNode => (
  <section>
    <div class="heading">
      <h2>{title}</h2>
      <div class="actions">{actions}</div>
    </div>
    {children}
  </section>
);

export const Empty = ({ children }: { children: ComponentChildren }): VNode => <p class="empty">{children}</p>;

export const Problem = ({ children }: { children: ComponentChildren }): VNode | null =>
  children ? (
    <p class="problem" role="alert">
      {children}
    </p>
  ) : null;

export function Loaded<T>({ live, children }: { live: Live<T>; children: (data: T) => ComponentChildren }): VNode {
  return (
    <>
      {live.error && (
        <Problem>
          <span>
            {live.error}
            {live.data !== undefined && " (What follows may be out of date.)"}
          </span>
          <button onClick={live.reload}>Try again</button>
        </Problem>
      )}
      {live.data !== undefined
        ? children(live.data)
        : !live.error && (
            <p class="empty loading" role="status">
              Loading…
            </p>
          )}
    </>
  );
}
