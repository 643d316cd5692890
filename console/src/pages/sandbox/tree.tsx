// The picture of a sandbox's tree, from which a node is chosen.

import type { VNode } from "preact";
import { useEffect, useMemo, useRef } from "preact/hooks";
import { call, path } from "../../api/client";
import { useLive } from "../../api/live";
import type { DecisionList, Sandbox, Tree as Family } from "../../api/types";
import { refine } from "../../route";
import { plural } from "../../text";
import { Loaded } from "../../ui/page";
import { Badge, Time } from "../../ui/values";
import { layOut, type Node } from "./layout";
import { NodePanel } from "./node";

/** The first is also `--row` in the style sheet. */
const [ROW, LANE] = [36, 26];
const MOST_EFFECTS = 1000;

const x = (it: Node): number => 16 + LANE * it.lane;
const y = (it: Node): number => ROW * (it.row + 0.5);

function edge(to: Node): string {
  if (!to.parent) return "";
  const start = `M${x(to.parent)},${y(to.parent)}`;
  return to.lane === to.parent.lane ? `${start}V${y(to)}` : `${start}V${y(to) - 8}q0,8 8,8H${x(to)}`;
}

function mark(it: Node): string {
  const [atX, atY] = it.lane === it.parent?.lane ? [x(it), y(it) - 15] : [x(it) - 14, y(it)];
  return `M${atX},${atY - 5}l5,5l-5,5l-5,-5z`;
}

const circle = (it: Node): string => `M${x(it) - 5},${y(it)}a5,5 0 1 0 10,0a5,5 0 1 0 -10,0`;
const square = (it: Node): string => `M${x(it) - 5},${y(it) - 5}h10v10h-10z`;
const cross = (it: Node): string => `M${x(it) - 4},${y(it) - 4}l8,8m0,-8l-8,8`;

/** One path for each kind of shape, however many nodes there are. */
function Picture({ rows }: { rows: Node[] }): VNode {
  const draw = (kind: string, shape: (it: Node) => string, which: (it: Node) => unknown) => (
    <path class={kind} d={rows.filter(which).map(shape).join("")} />
  );
  return (
    <svg width={rows.reduce((most, it) => Math.max(most, x(it)), 0) + 12} height={ROW * rows.length} aria-hidden="true">
      {draw("edge", edge, (it) => !it.effects.length)}
      {draw("edge marked", edge, (it) => it.effects.length)}
      {draw("effect", mark, (it) => it.effects.length)}
      {draw("snapshot", circle, (it) => it.snapshot ?? !it.parent)}
      {draw("sandbox", square, (it) => it.sandbox)}
      {draw("edge", cross, (it) => it.parent && !it.snapshot && !it.sandbox)}
    </svg>
  );
}

const label = (it: Node, own: string): VNode => (
  <>
    <span class={it.sandbox ? "name strong" : "name"}>{it.title}</span>
    {it.sandbox ? (
      <Badge of={it.sandbox.state} />
    ) : (
      <span class="dim">{it.parent ? it.snapshot?.origin : "template"}</span>
    )}
    {it.id === own && <span class="dim">this one</span>}
    {it.effects.length > 0 && <span class="badge warn">{plural(it.effects.length, "effect")}</span>}
    <span class="dim minor when">
      <Time at={it.snapshot?.created_at ?? null} />
    </span>
  </>
);

function Drawn({ rows, of, query }: { rows: Node[]; of: Sandbox; query: Record<string, string> }): VNode {
  const box = useRef<HTMLDivElement>(null);
  const chosen = rows.find((it) => it.id === query.node) ?? rows.find((it) => it.id === of.id) ?? rows[0];
  const at = chosen?.row ?? 0;
  useEffect(() => {
    const it = box.current;
    it?.scrollTo({ top: Math.min(Math.max(it.scrollTop, ROW * (at + 2) - it.clientHeight), ROW * (at - 1)) });
  }, [chosen?.id]);
  const move = (event: KeyboardEvent) => {
    const to = { ArrowUp: at - 1, ArrowDown: at + 1, PageUp: at - 10, PageDown: at + 10, Home: 0, End: rows.length };
    const row = { ...to, ArrowLeft: chosen?.parent?.row }[event.key];
    if (row === undefined) return;
    event.preventDefault();
    refine({ node: rows[Math.min(Math.max(row, 0), rows.length - 1)]?.id });
  };
  // These are the same objects until the tree changes, so choosing a node draws none of them again.
  const [picture, labels] = useMemo(() => [<Picture rows={rows} />, rows.map((it) => label(it, of.id))], [rows]);
  return (
    <div class="columns tree-page">
      <div>
        <div
          class="tree"
          ref={box}
          role="listbox"
          aria-label="Snapshots and sandboxes"
          aria-activedescendant={chosen?.id}
          tabIndex={0}
          onKeyDown={move}
        >
          {picture}
          <div role="none">
            {rows.map((it) => (
              <div
                id={it.id}
                key={it.id}
                role="option"
                aria-selected={it === chosen}
                onClick={() => refine({ node: it.id })}
              >
                {labels[it.row]}
              </div>
            ))}
          </div>
        </div>
        <p class="dim">○ a snapshot, ■ a sandbox, ◆ effects on the world, which no rewind undoes</p>
      </div>
      {chosen && <NodePanel of={chosen} rows={rows} own={of} />}
    </div>
  );
}

export function Tree({ of, query }: { of: Sandbox; query: Record<string, string> }): VNode {
  const last = useRef({ text: "", rows: [] as Node[] });
  const live = useLive(of.id, async (signal) => {
    const [tree, { decisions }] = await Promise.all([
      call<Family>(path`/sandboxes/${of.id}/tree`, { signal }),
      call<DecisionList>(path`/sandboxes/${of.id}/tree/effects`, { signal }),
    ]);
    const text = JSON.stringify([tree, decisions]);
    if (text !== last.current.text) last.current = { text, rows: layOut(tree, decisions) };
    return { rows: last.current.rows, isCut: decisions.length >= MOST_EFFECTS };
  });
  return (
    <Loaded live={live}>
      {({ rows, isCut }) => (
        <>
          <Drawn rows={rows} of={of} query={query} />
          {isCut && <p class="caution">{`Only the latest ${plural(MOST_EFFECTS, "effect")} are marked.`}</p>}
        </>
      )}
    </Loaded>
  );
}
