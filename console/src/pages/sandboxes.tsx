// The team's sandboxes.

import type { VNode } from "preact";
import { useMemo } from "preact/hooks";
import { useMay } from "../api/caller";
import { post } from "../api/client";
import { useSandboxes } from "../api/sandboxes";
import type { Sandbox } from "../api/types";
import { go, type Route } from "../route";
import { pairs, plural, size } from "../text";
import { Action, type Fields } from "../ui/action";
import { Field, Filter } from "../ui/fields";
import { Loaded, Page } from "../ui/page";
import { Table, type Column } from "../ui/table";
import { Badge, Id, Tags, Time } from "../ui/values";

const STATES = ["any", "running", "waiting", "parked", "paused", "starting", "lost", "failed"];

export const State = ({ of }: { of: Sandbox }): VNode => (
  <span class="tags">
    <Badge of={of.state} />
    {of.activity && of.activity !== "active" && <Badge of={of.activity} />}
    {of.branch && <Badge of={of.branch} />}
  </span>
);

const COLUMNS: Column<Sandbox>[] = [
  { title: "Sandbox", cell: (it) => <Id of={it.id} name={it.name} />, order: (it) => it.name ?? it.id },
  { title: "State", cell: (it) => <State of={it} />, order: (it) => it.state },
  { title: "Template", cell: (it) => it.template, order: (it) => it.template, isMinor: true },
  {
    title: "Shape",
    cell: (it) => `${plural(it.cpus, "CPU")}, ${size(it.memory_bytes)}`,
    order: (it) => it.memory_bytes,
    isMinor: true,
  },
  { title: "Labels", cell: (it) => <Tags of={pairs(it.labels)} />, isMinor: true },
  { title: "Created", cell: (it) => <Time at={it.created_at} />, order: (it) => it.created_at },
  { title: "Expires", cell: (it) => <Time at={it.expires_at} />, order: (it) => it.expires_at ?? "~", isMinor: true },
];

async function create({ name, template }: Fields): Promise<void> {
  go(["sandboxes", (await post<Sandbox>("/sandboxes", { name, template })).id]);
}

export function Sandboxes({ query }: Route): VNode {
  const live = useSandboxes();
  const searchable = useMemo(() => {
    const text = (it: Sandbox) => [it.id, it.name, it.template, it.node, ...pairs(it.labels)].join(" ").toLowerCase();
    return (live.data ?? []).map((it) => [it, text(it)] as const).reverse();
  }, [live.data]);
  const rows = useMemo(() => {
    const words = (query.find ?? "").toLowerCase().split(" ");
    const found = searchable.filter(([, text]) => words.every((word) => text.includes(word))).map(([it]) => it);
    return found.filter((it) => !query.state || it.state === query.state || it.activity === query.state);
  }, [searchable, query.find, query.state]);
  const actions = useMay("change") && (
    <Action label="Create" title="Create a sandbox" tone="primary" run={create}>
      <Field label="Name" name="name" placeholder="optional" />
      <Field label="Template" name="template" placeholder="base" />
      <p class="dim">It gets no grant, so nothing leaves it.</p>
    </Action>
  );
  const none = (
    <>
      No sandboxes yet. <code>coppice create</code> makes one.
    </>
  );
  return (
    <Page title="Sandboxes" actions={actions}>
      <div class="filters">
        <Filter label="Find" name="find" query={query} placeholder="name, id, template or label" isInstant />
        <Filter label="State" name="state" query={query} of={STATES} />
      </div>
      <Loaded live={live}>
        {(all) => (
          <Table rows={rows} columns={COLUMNS} id={(it) => it.id} empty={all.length ? "No sandbox matches." : none} />
        )}
      </Loaded>
    </Page>
  );
}
