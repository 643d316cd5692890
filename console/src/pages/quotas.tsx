// What teams use of their quotas. An operator sees all, and can change them.

import type { VNode } from "preact";
import { useMay } from "../api/caller";
import { call, path } from "../api/client";
import { useLive } from "../api/live";
import type { Quota, Team, TeamList } from "../api/types";
import { count, size } from "../text";
import { Action, type Fields } from "../ui/action";
import { Field } from "../ui/fields";
import { Loaded, Page } from "../ui/page";
import { Facts, Meter } from "../ui/values";

/** Each with its label, and the unit that it is typed in. */
const LIMITS: [keyof Quota, string, number][] = [
  ["sandboxes", "Sandboxes", 1],
  ["cpus", "CPUs", 1],
  ["memory_bytes", "Memory, in GiB", 2 ** 30],
  ["stored_bytes", "Stored, in GiB", 2 ** 30],
  ["requests_per_second", "Requests a second", 1],
  ["share", "Share", 1],
];

function Change({ of: { id, name, quota } }: { of: Team }): VNode {
  const run = async (fields: Fields) => {
    const limits = LIMITS.map(
      ([limit, , unit]) => [limit, fields[limit] && Math.round(Number(fields[limit]) * unit)] as const,
    );
    await call(path`/teams/${id}/quota`, { method: "PUT", body: { quota: Object.fromEntries(limits) } });
  };
  return (
    <Action label="Change" title={`The quotas of ${name}`} run={run}>
      {LIMITS.map(([limit, label, unit]) => {
        const now = quota?.[limit] == null ? "" : String(quota[limit] / unit);
        return (
          <Field
            label={label}
            name={limit}
            type="number"
            min={0}
            step={unit > 1 ? "any" : 1}
            defaultValue={now}
            placeholder="none"
          />
        );
      })}
    </Action>
  );
}

export function Quotas(): VNode {
  const isOperator = useMay("operate");
  const load = async (signal: AbortSignal) =>
    isOperator ? (await call<TeamList>("/teams", { signal })).teams : [await call<Team>("/team", { signal })];
  const card = (it: Team) => (
    <div class="card" key={it.id}>
      <div class="heading">
        <h2>{it.name}</h2>
        <div class="actions">{isOperator && <Change of={it} />}</div>
      </div>
      <Facts
        of={{
          Sandboxes: <Meter used={it.used?.sandboxes ?? 0} limit={it.quota?.sandboxes} show={count} />,
          CPUs: <Meter used={it.used?.cpus ?? 0} limit={it.quota?.cpus} show={count} />,
          Memory: <Meter used={it.used?.memory_bytes ?? 0} limit={it.quota?.memory_bytes} show={size} />,
          Stored: <Meter used={it.used?.stored_bytes ?? 0} limit={it.quota?.stored_bytes} show={size} />,
          "Requests a second": it.quota?.requests_per_second,
          Share: it.quota?.share,
        }}
      />
    </div>
  );
  return (
    <Page title="Quotas">
      <Loaded live={useLive("", load, 10)}>{(teams) => <div class="graphs">{teams.map(card)}</div>}</Loaded>
    </Page>
  );
}
