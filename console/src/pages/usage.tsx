// How long sandboxes ran, and what is spent of budgets.

import type { VNode } from "preact";
import { all, saveAs } from "../api/client";
import { useGet, useLive } from "../api/live";
import type { Agent, Sandbox, Usage as Sums, UsageRow } from "../api/types";
import { useMay } from "../api/caller";
import type { Route } from "../route";
import { count, csv } from "../text";
import { Budgets } from "../ui/budget";
import { Filter } from "../ui/fields";
import { Empty, Loaded, Page, Section } from "../ui/page";
import { Table, type Column } from "../ui/table";
import { Id } from "../ui/values";

/** Each takes a request. */
const MOST_BUDGETS = 12;

const hours = (title: string, read: (it: UsageRow) => number): Column<UsageRow> => ({
  title,
  cell: (it) => count(read(it) / 3600),
  order: read,
});

function download({ rows }: Sums): void {
  const lines = rows.map((it) => [it.team, it.group, it.seconds, it.cpu_seconds, it.gib_seconds]);
  saveAs("usage.csv", csv([["team", "group", "seconds", "cpu_seconds", "gib_seconds"], ...lines]));
}

function Time({ query }: Pick<Route, "query">): VNode {
  const by = query.label ? `label:${query.label}` : (query.by ?? "sandbox");
  const live = useGet<Sums>("/usage", { by, from: query.from, to: query.to, team: query.teams && "*" }, 30);
  const group = (it: UsageRow) => (by === "sandbox" ? <Id of={it.group} /> : it.group || <span class="dim">none</span>);
  const columns: Column<UsageRow>[] = [
    ...(by === "team" || query.teams ? [{ title: "Team", cell: (it: UsageRow) => it.team }] : []),
    ...(by === "team" ? [] : [{ title: query.label ?? "Sandbox", cell: group }]),
    hours("Hours", (it) => it.seconds),
    { ...hours("CPU hours", (it) => it.cpu_seconds), isMinor: true },
    hours("GiB hours", (it) => it.gib_seconds),
  ];
  const { data } = live;
  return (
    <Section
      title="Time that sandboxes ran"
      actions={data && <button onClick={() => download(data)}>Export CSV</button>}
    >
      <div class="filters">
        <Filter label="By" name="by" query={query} of={["sandbox", "team"]} />
        <Filter label="Or by the label" name="label" query={query} />
        <Filter label="From, in UTC" name="from" query={query} type="date" />
        <Filter label="Before" name="to" query={query} type="date" />
        {useMay("operate") && <Filter label="Teams" name="teams" query={query} of={["ours", "all"]} />}
      </div>
      <Loaded live={live}>
        {({ rows, truncated, from, to }) => (
          <>
            <Table
              rows={rows}
              columns={columns}
              id={(it) => `${it.team} ${it.group}`}
              empty="Nothing ran in that time."
            />
            <p class="dim">{`From ${from.slice(0, 10)} to ${to.slice(0, 10)}.${truncated ? " Only the largest are listed." : ""}`}</p>
          </>
        )}
      </Loaded>
    </Section>
  );
}

/** Those that have a budget of their own, or may have, newest first. */
async function spenders(signal: AbortSignal): Promise<(Sandbox | Agent)[]> {
  const [sandboxes, agents] = await Promise.all([
    all<Sandbox>("/sandboxes", "sandboxes", { signal }),
    all<Agent>("/agents", "agents", { signal }),
  ]);
  const found = [
    ...sandboxes.filter((it) => it.grant?.budget),
    ...agents.filter((it) => !it.parent && it.state !== "stopped"),
  ];
  return found.sort((a, b) => b.created_at.localeCompare(a.created_at));
}

function Spending({ query }: Pick<Route, "query">): VNode {
  const card = (id: string, name?: string | null) => (
    <div class="card" key={id}>
      <h3>
        <Id of={id} name={name} />
      </h3>
      <Budgets of={id} />
    </div>
  );
  const draw = (found: (Sandbox | Agent)[]) =>
    found.length ? (
      <>
        <div class="graphs">{found.slice(0, MOST_BUDGETS).map((it) => card(it.id, it.name))}</div>
        {found.length > MOST_BUDGETS && <p class="dim">{`These are the newest of ${count(found.length)}.`}</p>}
      </>
    ) : (
      <Empty>No sandbox or agent has a budget.</Empty>
    );
  const live = useLive("spenders", spenders, 60);
  return (
    <Section title="Budgets">
      <div class="filters">
        <Filter label="Of" name="of" query={query} placeholder="a sandbox, an agent or a key's id" />
      </div>
      {query.of ? card(query.of, query.of) : <Loaded live={live}>{draw}</Loaded>}
    </Section>
  );
}

export const Usage = ({ query }: Route): VNode => (
  <Page title="Usage">
    <Spending query={query} />
    <Time query={query} />
  </Page>
);
