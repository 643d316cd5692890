// The team's API keys, for admins.

import type { VNode } from "preact";
import { useContext } from "preact/hooks";
import { SignedIn, useMay } from "../api/caller";
import { all, path, post, remove } from "../api/client";
import { useLive } from "../api/live";
import type { Key } from "../api/types";
import { json } from "../text";
import { Action, type Fields } from "../ui/action";
import { Choice, Field } from "../ui/fields";
import { Loaded, Page } from "../ui/page";
import { Table, type Column } from "../ui/table";
import { Badge, Block, Time } from "../ui/values";

const Own = ({ id, children }: { id: string; children: VNode }): VNode | null =>
  useContext(SignedIn).key?.id === id ? children : null;

const Revoke = ({ of: { id, name } }: { of: Key }): VNode => (
  <Action label="Revoke" tone="danger" run={async () => void (await remove(path`/keys/${id}`))}>
    <p>{`This revokes ${name}, and the keys that were made with it, for good.`}</p>
    <Own id={id}>
      <p class="caution">
        You are signed in with it. On a single machine, a restart gives the data directory a new key.
      </p>
    </Own>
  </Action>
);

const ceiling = (it: Key): VNode | null =>
  it.ceiling && (
    <details>
      <summary>Show</summary>
      <Block>{json(it.ceiling)}</Block>
    </details>
  );

const COLUMNS: Column<Key>[] = [
  {
    title: "Key",
    cell: (it) => (
      <>
        {it.name + (it.claim ? ` (${it.claim})` : "")}{" "}
        <Own id={it.id}>
          <Badge of="yours" />
        </Own>
      </>
    ),
    order: (it) => it.name,
  },
  { title: "Id", cell: (it) => <code>{it.id}</code>, isMinor: true },
  { title: "Role", cell: (it) => it.role, order: (it) => it.role },
  { title: "Ceiling", cell: ceiling, isMinor: true },
  { title: "Made", cell: (it) => <Time at={it.created_at} />, order: (it) => it.created_at, isMinor: true },
  { title: "Expires", cell: (it) => <Time at={it.expires_at} />, isMinor: true },
  { title: "", cell: (it) => (it.revoked_at ? <Badge of="revoked" /> : <Revoke of={it} />) },
];

async function create({ name, role, days }: Fields): Promise<VNode> {
  const key = await post<Key>("/keys", { name, role, ttl_seconds: days && Number(days) * 86_400 });
  return (
    <>
      <p>Copy it now, since it is shown only this once.</p>
      <Block>{key.secret ?? ""}</Block>
    </>
  );
}

export function Keys(): VNode {
  const actions = useMay("administer") && (
    <Action label="Create" title="Create a key" tone="primary" run={create}>
      <Field label="Name" name="name" placeholder="letters, digits, dots and dashes" required />
      <Choice label="Role" name="role" of={["member", "approver", "viewer", "admin"]} />
      <Field label="Days that it lasts" name="days" type="number" min={1} placeholder="no end" />
    </Action>
  );
  return (
    <Page title="Keys" actions={actions}>
      <Loaded live={useLive("", (signal) => all<Key>("/keys", "keys", { signal }), 15)}>
        {(rows) => <Table rows={rows} columns={COLUMNS} id={(it) => it.id} empty="The team has no key." />}
      </Loaded>
    </Page>
  );
}
