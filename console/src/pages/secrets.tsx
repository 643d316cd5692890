// The names and terms of secrets. No call gives a value.

import type { VNode } from "preact";
import { all } from "../api/client";
import { useLive } from "../api/live";
import type { Secret } from "../api/types";
import { Loaded, Page, Problem } from "../ui/page";
import { Table, type Column } from "../ui/table";
import { Tags, Time } from "../ui/values";

const COLUMNS: Column<Secret>[] = [
  {
    title: "Secret",
    cell: (it) => (
      <>
        {it.name}
        <Problem>{it.problem}</Problem>
      </>
    ),
    order: (it) => it.name,
  },
  { title: "Goes only to", cell: (it) => <Tags of={it.hosts} /> },
  { title: "As", cell: (it) => it.scheme + (it.allow_plaintext ? ", also without TLS" : ""), isMinor: true },
  { title: "Version", cell: (it) => it.version, isMinor: true },
  { title: "Set", cell: (it) => <Time at={it.updated_at} />, order: (it) => it.updated_at },
];

const NONE = (
  <>
    No secrets yet. <code>coppice secret set</code> keeps one.
  </>
);

export const Secrets = (): VNode => (
  <Page title="Secrets">
    <Loaded live={useLive("", (signal) => all<Secret>("/secrets", "secrets", { signal }), 15)}>
      {(rows) => <Table rows={rows} columns={COLUMNS} id={(it) => it.name} empty={NONE} />}
    </Loaded>
    <p class="dim">The gate adds a secret's value to requests. Nothing can show it again.</p>
  </Page>
);
