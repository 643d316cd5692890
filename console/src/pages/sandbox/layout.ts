// Lays a tree of snapshots out in rows and lanes, and finds the edge of each effect.

import type { Decision, Sandbox, Snapshot, Tree } from "../../api/types";

/** With neither a snapshot nor a sandbox, it is the template, or a timeline that was left and had effects. */
export interface Node {
  id: string;
  title: string;
  snapshot?: Snapshot;
  sandbox?: Sandbox;
  /** On the edge that leads here. */
  effects: Decision[];
  parent?: Node;
  children: Node[];
  /** How many nodes are at or below it. */
  weight: number;
  row: number;
  lane: number;
}

const ROOT = "template";

/** Parents come before their children. */
function connect({ snapshots, sandboxes }: Tree, effects: Decision[]): Node[] {
  const nodes = new Map<string, Node>();
  const add = (id: string, title: string, under: string | null, what: Partial<Node> = {}) => {
    const parent = nodes.get(under ?? ROOT) ?? nodes.get(ROOT);
    const node: Node = { id, title, effects: [], parent, children: [], weight: 1, row: 0, lane: 0, ...what };
    parent?.children.push(node);
    nodes.set(id, node);
    return node;
  };
  add(ROOT, (snapshots[0] ?? sandboxes[0])?.template ?? "", null);
  const taken = snapshots.map((it) => add(it.id, it.name ?? it.id, it.parent, { snapshot: it }));
  sandboxes.forEach((it) => add(it.id, it.name ?? it.id, it.snapshot, { sandbox: it }));
  for (const it of effects) {
    const isNext = ({ snapshot }: Node) => snapshot?.sandbox === it.sandbox && snapshot.created_at >= it.time;
    const next = taken.find(isNext) ?? nodes.get(it.sandbox);
    // If its snapshot has been removed since, the edge runs past that.
    const start = nodes.get(it.snapshot ?? ROOT);
    const left = `${it.sandbox}-${start?.id}`;
    const end =
      next && (!start || next.parent === start)
        ? next
        : (nodes.get(left) ??
          add(left, nodes.has(it.sandbox) ? "Left by a rewind" : "A removed sandbox", start?.id ?? null));
    end.effects.push(it);
  }
  return [...nodes.values()];
}

/** The heaviest child goes on in its parent's lane, so n nodes take at most log n lanes. */
export function layOut(tree: Tree, effects: Decision[]): Node[] {
  const [nodes, rows] = [connect(tree, effects), [] as Node[]];
  for (const node of nodes.toReversed()) if (node.parent) node.parent.weight += node.weight;
  const heavier = (a: Node | undefined, b: Node) => {
    const isOwn = b.sandbox && b.id === b.parent?.snapshot?.sandbox;
    return !a || b.weight > a.weight || (b.weight === a.weight && isOwn) ? b : a;
  };
  const place = (first: Node | undefined, lane: number) => {
    for (let node = first; node;) {
      Object.assign(node, { row: rows.length, lane });
      rows.push(node);
      const main: Node | undefined = node.children.reduce(heavier, undefined);
      node.children.forEach((it) => it === main || place(it, lane + 1));
      node = main;
    }
  };
  place(nodes[0], 0);
  return rows;
}
