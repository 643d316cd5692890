// Single values, as they are shown everywhere.

import type { ComponentChildren, VNode } from "preact";
import { href } from "../route";
import { exactly, instant, relative } from "../text";

const TONES = {
  good: "running ready allow done active reasoning executing committed added",
  warn: "starting pending held defer building draining suspended speculative compensatable unknown released changed",
  bad: "lost failed deny denied down irreversible revoked removed",
};

export function Badge({ of }: { of: string }): VNode {
  const tone = Object.entries(TONES).find(([, words]) => words.split(" ").includes(of));
  return <span class={`badge ${tone?.[0] ?? ""}`}>{of}</span>;
}

export const Tags = ({ of }: { of: string[] }): VNode => (
  <span class="tags">
    {of.map((it) => (
      <span class="tag">{it}</span>
    ))}
  </span>
);

export const Time = ({ at, isExact }: { at: string | null; isExact?: boolean }): VNode | null =>
  at ? (
    <time dateTime={at} title={at}>
      {isExact ? instant(at) : relative(at)}
    </time>
  ) : null;

const PAGES: Record<string, string> = { sb: "sandboxes", ag: "agents", ap: "approvals", bd: "templates", d: "audit" };

/** It links to the page of whatever has that id, if that has one. */
export function Id({ of, name }: { of: string | null; name?: string | null }): VNode | null {
  if (!of) return null;
  const page = PAGES[of.slice(0, -16)];
  const text = name ?? <code>{of}</code>;
  return page ? <a href={href([page, of])}>{text}</a> : <span>{text}</span>;
}

/** Those that are null, false or empty are left out. */
export const Facts = ({ of }: { of: Record<string, ComponentChildren> }): VNode => (
  <dl>
    {Object.entries(of).map(
      ([name, value]) =>
        (value || value === 0) && (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ),
    )}
  </dl>
);

export const Block = ({ children }: { children: string }): VNode => <pre tabIndex={0}>{children}</pre>;

/** All of it, with no character hidden and nothing to scroll past unseen. */
export function Exact({ children }: { children: string }): VNode {
  const { text, hasEscapes } = exactly(children);
  return (
    <>
      <pre class="exact">{text}</pre>
      {hasEscapes && (
        <p class="caution">It has hidden characters, which are shown as escapes, as are its backslashes.</p>
      )}
    </>
  );
}

export const Meter = ({
  used,
  limit,
  show,
}: {
  used: number;
  limit?: number | null;
  show: (it: number) => string;
}): VNode => (
  <span class="meter">
    <span>
      {show(used)} <span class="dim">{limit == null ? "with no limit" : `of ${show(limit)}`}</span>
    </span>
    {limit != null && (
      <meter aria-label="Used" value={used} max={limit} low={limit * 0.75} high={limit * 0.9} optimum={0} />
    )}
  </span>
);
