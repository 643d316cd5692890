// Decisions of the audit log: in a table, and what led to one.

import type { VNode } from "preact";
import { useMay } from "../api/caller";
import { path, post } from "../api/client";
import type { Decision, Explanation, ToolResult } from "../api/types";
import { href } from "../route";
import { size } from "../text";
import { Action } from "./action";
import { Empty, Section } from "./page";
import { Table, type Column } from "./table";
import { Badge, Block, Exact, Id, Tags, Time } from "./values";

export const requestOf = (it: Decision): string =>
  `${it.method ?? it.kind} ${it.tool ?? `${it.host}${it.port ? `:${it.port}` : ""}${it.path ?? ""}`}`.trim();

const COLUMNS: Column<Decision>[] = [
  { title: "Time", cell: (it) => <Time at={it.time} isExact />, isMinor: true },
  { title: "Verdict", cell: (it) => <Badge of={it.verdict} /> },
  {
    title: "Request",
    cell: (it) => (
      <span class="clipped">
        <a href={href(["audit", it.id])}>{requestOf(it)}</a>{" "}
        <span class="dim">{it.arguments == null ? it.detail : JSON.stringify(it.arguments)}</span>
      </span>
    ),
  },
  { title: "Caller", cell: (it) => <Id of={it.sandbox || it.key} />, isMinor: true },
  { title: "Reason", cell: (it) => it.reason, isMinor: true },
  { title: "Outcome", cell: (it) => <span class="clipped">{it.outcome}</span>, isMinor: true },
];

export const Decisions = ({ of, empty = "None." }: { of: Decision[]; empty?: string }): VNode => (
  <Table rows={of} columns={COLUMNS} id={(it) => it.id} empty={empty} />
);

export function Undo({ of }: { of: Decision }): VNode | null {
  const mayChange = useMay("change");
  if (of.compensated) return <Badge of="undone" />;
  if (!of.compensation || !mayChange) return null;
  const run = async () => {
    const { refusal, message, result } = await post<ToolResult>(path`/audit/${of.id}/compensate`);
    if (refusal) throw Error(message ?? refusal);
    if ((result as { isError?: boolean }).isError) throw Error(`The tool failed: ${JSON.stringify(result)}`);
  };
  return (
    <Action label="Undo" run={run}>
      <p>This makes the call that is registered to undo it, once.</p>
      <Exact>{`${of.compensation.tool} ${JSON.stringify(of.compensation.args ?? {}, null, 2)}`}</Exact>
    </Action>
  );
}

const EFFECT_COLUMNS: Column<Decision>[] = [
  { title: "Effect", cell: (it) => <Badge of={it.effect ?? ""} /> },
  { title: "Request", cell: (it) => <a href={href(["audit", it.id])}>{requestOf(it)}</a> },
  { title: "", cell: (it) => <Undo of={it} /> },
];

export const Effects = ({ of }: { of: Decision[] }): VNode => (
  <Table rows={of} columns={EFFECT_COLUMNS} id={(it) => it.id} empty="None." />
);

export const Causes = ({ of: { context, inputs, marked_by, decision } }: { of: Explanation }): VNode => (
  <>
    {decision?.context && (
      <Section title="What its model had been shown">
        {!context.length && <Empty>That context is no longer kept.</Empty>}
        {context.map((it) => (
          <details open={it.role !== "system"}>
            <summary>
              {it.role} <span class="dim">{`${size(it.size_bytes)} ${it.source ?? ""}`}</span> <Tags of={it.labels} />
            </summary>
            <Block>{it.text ?? `BLAKE3 ${it.digest}`}</Block>
          </details>
        ))}
      </Section>
    )}
    {marked_by.length > 0 && (
      <Section title="Where its labels came from">
        <Decisions of={marked_by} />
      </Section>
    )}
    <Section title="What it had been given before">
      <Decisions of={inputs} empty="No reply or upload." />
      {inputs.some((it) => it.sandbox !== decision?.sandbox) && (
        <p class="dim">Some went to a parent before that delegated to it, and it may not have seen those.</p>
      )}
    </Section>
  </>
);
