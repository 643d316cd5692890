// The machines that run sandboxes, for operators.

import type { VNode } from "preact";
import { path, post } from "../api/client";
import { useGet } from "../api/live";
import type { Node, NodeList } from "../api/types";
import { pairs, size } from "../text";
import { Action } from "../ui/action";
import { Loaded, Page } from "../ui/page";
import { Table, type Column } from "../ui/table";
import { Badge, Meter, Tags, Time } from "../ui/values";

function Drain({ of: { id, name, state } }: { of: Node }): VNode | null {
  const drain = (undo: boolean) => async () => void (await post(path`/nodes/${id}/drain`, { undo }));
  if (state === "down") return null;
  return state === "ready" ? (
    <Action label="Drain" run={drain(false)}>
      <p>{`${name} takes no new sandbox, and those that run there move to other nodes.`}</p>
    </Action>
  ) : (
    <Action label="End the drain" run={drain(true)} />
  );
}

const COLUMNS: Column<Node>[] = [
  { title: "Node", cell: (it) => it.name, order: (it) => it.name },
  {
    title: "State",
    cell: (it) => (
      <>
        <Badge of={it.state} /> {it.problem}
      </>
    ),
    order: (it) => it.state,
  },
  { title: "Sandboxes", cell: (it) => it.sandboxes, order: (it) => it.sandboxes },
  {
    title: "Memory set aside",
    cell: (it) => <Meter used={it.reserved_bytes} limit={it.memory_bytes} show={size} />,
    order: (it) => it.reserved_bytes / it.memory_bytes,
    isMinor: true,
  },
  { title: "Free", cell: (it) => size(it.available_bytes), order: (it) => it.available_bytes, isMinor: true },
  {
    title: "Platform",
    cell: (it) => <Tags of={[it.platform, `Coppice ${it.version}`, ...pairs(it.labels)]} />,
    isMinor: true,
  },
  { title: "Seen", cell: (it) => <Time at={it.seen_at} />, isMinor: true },
  { title: "", cell: (it) => <Drain of={it} /> },
];

const NONE = (
  <>
    No node has joined. <code>coppice nodes token</code> lets one.
  </>
);

export const Nodes = (): VNode => (
  <Page title="Nodes">
    <Loaded live={useGet<NodeList>("/nodes")}>
      {({ nodes }) => <Table rows={nodes} columns={COLUMNS} id={(it) => it.id} empty={NONE} />}
    </Loaded>
  </Page>
);
