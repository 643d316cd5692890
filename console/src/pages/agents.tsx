// The list of hosted agents.

import type { VNode } from "preact";
import { all } from "../api/client";
import { useLive } from "../api/live";
import type { Agent } from "../api/types";
import { type Route } from "../route";
import { Filter } from "../ui/fields";
import { Loaded, Page } from "../ui/page";
import { Table, type Column } from "../ui/table";
import { Badge, Id } from "../ui/values";

export const waitOf = (it: Agent): VNode | string | null =>
  it.waiting_for === "approval" ? <Id of={it.subject} name="an approval" /> : it.waiting_for;

const COLUMNS: Column<Agent>[] = [
  { title: "Agent", cell: (it) => <Id of={it.id} name={it.name} />, order: (it) => it.name },
  { title: "State", cell: (it) => <Badge of={it.state} />, order: (it) => it.state },
  { title: "Waits for", cell: waitOf, order: (it) => it.waiting_for ?? "" },
  { title: "Open turns", cell: (it) => it.open_turns, order: (it) => it.open_turns, isMinor: true },
  { title: "Version", cell: (it) => it.version, isMinor: true },
];

export function Agents({ query }: Route): VNode {
  const live = useLive("", (signal) => all<Agent>("/agents", "agents", { signal }), 10);
  const isWanted = (it: Agent) =>
    `${it.id} ${it.name} ${it.state} ${it.waiting_for}`.toLowerCase().includes(query.find?.toLowerCase() ?? "");
  const none = (
    <>
      No agents yet. <code>coppice agent deploy</code> makes one.
    </>
  );
  return (
    <Page title="Agents">
      <div class="filters">
        <Filter label="Find" name="find" query={query} placeholder="name or state" isInstant />
      </div>
      <Loaded live={live}>
        {(rows) => (
          <Table
            rows={rows.filter(isWanted)}
            columns={COLUMNS}
            id={(it) => it.id}
            empty={rows.length ? "No agent matches." : none}
          />
        )}
      </Loaded>
    </Page>
  );
}
