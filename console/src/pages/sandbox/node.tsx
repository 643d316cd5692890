// The chosen node of a tree: what it is, and forking, rewinding and comparing from it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { useMay } from "../../api/caller";
import { path, post } from "../../api/client";
import type { Change, DiffResult, ForkResult, RewindResult, Sandbox } from "../../api/types";
import { size } from "../../text";
import { Action, type Fields } from "../../ui/action";
import { Effects } from "../../ui/decisions";
import { Field } from "../../ui/fields";
import { Section } from "../../ui/page";
import { Table, type Column } from "../../ui/table";
import { Badge, Facts, Id, Tags, Time } from "../../ui/values";
import type { Node } from "./layout";

const CHANGES: Column<Change>[] = [
  { title: "Change", cell: (it) => <Badge of={it.kind} /> },
  { title: "Path", cell: (it) => <code>{it.path + (it.file_type === "directory" ? "/" : "")}</code> },
];

interface Props {
  of: Node;
  rows: Node[];
  /** The sandbox whose page this is. */
  own: Sandbox;
}

export const Forks = ({ of }: { of: Sandbox[] }): VNode => (
  <ul>
    {of.map((it) => (
      <li>
        Made <Id of={it.id} name={it.name} />
      </li>
    ))}
  </ul>
);

function Fork({ of, own }: Props): VNode {
  const run = async ({ name, inherit }: Fields) => {
    if (of.sandbox) return <Forks of={(await post<ForkResult>(path`/sandboxes/${of.id}/fork`)).sandboxes} />;
    return <Forks of={[await post<Sandbox>("/sandboxes", { snapshot: of.id, name, parent: inherit && own.id })]} />;
  };
  return (
    <Action label="Fork from here" tone="primary" run={run}>
      <p>{`This starts a new sandbox from ${of.title}${of.sandbox ? " as it is now, with its grant" : ""}.`}</p>
      {of.snapshot && <Field label="Name" name="name" placeholder="optional" />}
      {of.snapshot && (
        <Field label={`Give it the grant of ${own.name ?? own.id}`} name="inherit" type="checkbox" defaultChecked />
      )}
    </Action>
  );
}

function Rewind({ of, own }: Props): VNode {
  const run = async () => {
    const { effects_not_undone: effects } = await post<RewindResult>(path`/sandboxes/${own.id}/rewind`, {
      snapshot: of.id,
    });
    return (
      <>
        <p>
          {effects.length
            ? "Rewound, but these effects on the world are not undone."
            : "Rewound. It had had no effect on the world since."}
        </p>
        {effects.length > 0 && <Effects of={effects} />}
      </>
    );
  };
  return (
    <Action label="Rewind to here" run={run}>
      <p>{`This puts ${own.name ?? own.id} back at ${of.title}. What it has written since its last snapshot is lost, and what it has done to the world stays done.`}</p>
    </Action>
  );
}

function Diff({ of, rows, own }: Props): VNode {
  const others = rows.filter((it) => it !== of && (it.snapshot ?? it.sandbox));
  const [usual, setOther] = useState(of.id === own.id ? of.parent?.id : own.id);
  const run = async ({ other, path }: Fields) => {
    // A sandbox is later than any snapshot.
    const time = (it?: Node) => it?.snapshot?.created_at ?? "~";
    const chosen = others.find((it) => it.id === other);
    const [from, to] = time(chosen) < time(of) ? [chosen, of] : [of, chosen];
    const { changes, truncated, unflushed } = await post<DiffResult>("/diff", { from: from?.id, to: to?.id, path });
    return (
      <>
        <p>{`From ${from?.title} to ${to?.title}:`}</p>
        <Table rows={changes} columns={CHANGES} id={(it) => it.path} empty="No file differs." />
        {truncated && <p class="caution">There are more. Compare one directory to see them.</p>}
        {unflushed.length > 0 && <p class="caution">Writes that had not reached the disk are not seen.</p>}
      </>
    );
  };
  return (
    <Action label="Diff" run={run}>
      <label>
        <span>{`Compare ${of.title} with`}</span>
        <select name="other" required onChange={(event) => setOther(event.currentTarget.value)}>
          {others.map((it) => (
            <option value={it.id} selected={it.id === usual}>
              {it.title}
            </option>
          ))}
        </select>
      </label>
      <Field label="Only this path" name="path" placeholder="/" />
    </Action>
  );
}

export function NodePanel(props: Props): VNode {
  const { id, title, snapshot, sandbox, parent, effects } = props.of;
  const history = (snapshot ?? sandbox)?.history ?? [];
  return (
    <aside class="card" key={id}>
      <h2>{title}</h2>
      {useMay("change") && (snapshot ?? sandbox) && (
        <div class="actions">
          <Fork {...props} />
          {snapshot && <Rewind {...props} />}
          <Diff {...props} />
        </div>
      )}
      {!parent && <p class="dim">The template that this tree began at.</p>}
      <Facts
        of={{
          Id: (snapshot ?? sandbox) && <Id of={id} />,
          State: sandbox && <Badge of={sandbox.state} />,
          "Taken of": snapshot && (
            <Id of={snapshot.sandbox} name={props.rows.find((it) => it.id === snapshot.sandbox)?.sandbox?.name} />
          ),
          Taken: snapshot && <Time at={snapshot.created_at} isExact />,
          Turn: snapshot?.turn,
          Stored:
            snapshot &&
            (snapshot.durable
              ? `${size(snapshot.stored_bytes)}${snapshot.disk_only ? ", with no RAM" : ""}`
              : "not yet"),
          Expires: snapshot?.expires_at && <Time at={snapshot.expires_at} />,
          History: history.length > 0 && <Tags of={history} />,
        }}
      />
      {effects.length > 0 && (
        <Section title="Effects on the way here">
          <Effects of={effects} />
        </Section>
      )}
    </aside>
  );
}
