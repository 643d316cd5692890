// Templates, their warm pools, and builds with their logs.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { useMay } from "../api/caller";
import { all, lines, messageOf, path, post, send } from "../api/client";
import { useGet, useLive, useWhileVisible, type Live } from "../api/live";
import type { Build, BuildEvent, Pool, PoolList, Template } from "../api/types";
import { plural, size } from "../text";
import { Action } from "../ui/action";
import { Log } from "../ui/log";
import { Loaded, Page, Problem, Section } from "../ui/page";
import { Table, type Column } from "../ui/table";
import { Badge, Facts, Id, Time } from "../ui/values";

/** In characters. */
const MOST_LOG = 1 << 20;

const steps = (it: Build): string => `${it.steps_run} run, ${it.steps_cached} cached`;

const BUILDS: Column<Build>[] = [
  { title: "Build", cell: (it) => <Id of={it.id} name={it.names.join(", ") || null} /> },
  { title: "State", cell: (it) => <Badge of={it.state} /> },
  { title: "Steps", cell: steps, isMinor: true },
  { title: "Started", cell: (it) => <Time at={it.created_at} /> },
];

const columns = (pools: Pool[]): Column<Template>[] => [
  { title: "Template", cell: (it) => it.names.join(", "), order: (it) => it.names.join() },
  { title: "Id", cell: (it) => (it.stock ? <Badge of="stock" /> : <code>{it.id}</code>), isMinor: true },
  { title: "Shape", cell: (it) => `${plural(it.cpus, "CPU")}, ${size(it.memory_bytes)}` },
  { title: "Warm", cell: (it) => pools.reduce((sum, pool) => sum + (pool.template === it.id ? pool.warm : 0), 0) },
  { title: "Built", cell: (it) => <Time at={it.created_at} />, order: (it) => it.created_at ?? "", isMinor: true },
];

export function Templates(): VNode {
  const templates = useLive("", (signal) => all<Template>("/templates", "templates", { signal }), 15);
  const builds = useLive("", async (signal) => (await all<Build>("/builds", "builds", { signal })).reverse());
  const pools = useGet<PoolList>("/pools", {}, 15).data?.pools ?? [];
  const none = (
    <>
      No build in the last 30 days. <code>coppice template build</code> starts one.
    </>
  );
  return (
    <Page title="Templates">
      <Loaded live={templates}>
        {(rows) => <Table rows={rows} columns={columns(pools)} id={(it) => it.id} empty="None." />}
      </Loaded>
      <Section title="Builds">
        <Loaded live={builds}>
          {(rows) => <Table rows={rows} columns={BUILDS} id={(it) => it.id} empty={none} />}
        </Loaded>
      </Section>
    </Page>
  );
}

function useLog(id: string): Live<string> {
  const [state, setState] = useState<{ data?: string; offset: number; error?: string }>({ offset: 0 });
  const reload = useWhileVisible(id, async (signal) => {
    try {
      const reply = await send(path`/builds/${id}/logs`, { query: { offset: state.offset }, signal });
      for await (const it of lines<BuildEvent>(reply)) {
        setState((old) => ({ data: ((old.data ?? "") + it.text).slice(-MOST_LOG), offset: it.next_offset }));
      }
    } catch (error) {
      if (!signal.aborted) setState((old) => ({ ...old, error: messageOf(error) }));
    }
  });
  return { ...state, reload };
}

export function BuildPage({ id }: { id: string }): VNode {
  const [live, log] = [useGet<Build>(path`/builds/${id}`, {}, 3), useLog(id)];
  const cancel = useMay("change") && live.data?.state === "building" && (
    <Action label="Stop the build" tone="danger" run={async () => void (await post(path`/builds/${id}/cancel`))}>
      <p>It stops for everyone who waits for it.</p>
    </Action>
  );
  const draw = (it: Build) => (
    <>
      <Problem>{it.error?.message}</Problem>
      <Facts
        of={{
          Template: it.template && <code>{it.template}</code>,
          Steps: steps(it),
          Started: <Time at={it.created_at} isExact />,
          Ended: it.finished_at && <Time at={it.finished_at} isExact />,
        }}
      />
      <Loaded live={log}>{(text) => <Log>{text}</Log>}</Loaded>
    </>
  );
  return (
    <Page
      title={`Build of ${live.data?.names.join(", ") || id}`}
      status={live.data && <Badge of={live.data.state} />}
      actions={cancel}
    >
      <Loaded live={live}>{draw}</Loaded>
    </Page>
  );
}
