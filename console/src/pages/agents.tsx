// Hosted agents: what each waits for, its turns, and talking to it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { useMay } from "../api/caller";
import { all, path, post } from "../api/client";
import { useGet, useLive } from "../api/live";
import type { Agent, StopResult, TriggerState, Turn, TurnList } from "../api/types";
import { href, type Route } from "../route";
import { json } from "../text";
import { Action, type Fields } from "../ui/action";
import { Budgets } from "../ui/budget";
import { Effects } from "../ui/decisions";
import { Filter } from "../ui/fields";
import { Empty, Loaded, Page, Problem, Section } from "../ui/page";
import { Table, type Column } from "../ui/table";
import { Badge, Block, Facts, Id, Tags, Time } from "../ui/values";

const waitOf = (it: Agent): VNode | string | null =>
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

const Steps = ({ of }: { of: Turn }): VNode => (
  <Loaded live={useGet<Turn>(path`/turns/${of.id}`, {}, of.ended_at ? 0 : 2)}>
    {(it) => (
      <>
        {it.payload && <Block>{it.payload}</Block>}
        <ol class="steps">
          {it.steps.map((step) => (
            <li>
              <Badge of={step.kind} /> {step.decision ? <Id of={step.decision} name={step.summary} /> : step.summary}{" "}
              <span class="dim">{step.outcome ?? "not ended"}</span>
            </li>
          ))}
        </ol>
        {it.report && <Block>{it.report}</Block>}
        <Problem>{it.error && `${it.error.message} [${it.error.code}]`}</Problem>
      </>
    )}
  </Loaded>
);

function TurnItem({ of: it, isFirst }: { of: Turn; isFirst: boolean }): VNode {
  const [isOpen, setOpen] = useState(isFirst);
  return (
    <details open={isOpen} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        <Badge of={it.state} /> {`${it.trigger} ${it.trigger_name} `}
        <span class="dim">
          <Time at={it.created_at} />
        </span>
      </summary>
      {useMay("change") ? isOpen && <Steps of={it} key={it.state} /> : <Empty>Its steps take a member's key.</Empty>}
    </details>
  );
}

const Turns = ({ id, page }: { id: string; page?: string }): VNode => (
  <Loaded live={useGet<TurnList>(path`/agents/${id}/turns`, { page_size: 20, page_token: page }, 3)}>
    {({ turns, next_page_token: next }) => (
      <>
        {!turns.length && <Empty>It has had no turn.</Empty>}
        {turns.map((it, at) => (
          <TurnItem key={it.id} of={it} isFirst={at === 0} />
        ))}
        {next && <a href={href(["agents", id], { page: next })}>Older</a>}
      </>
    )}
  </Loaded>
);

const Text = ({ label }: { label: string }): VNode => (
  <label>
    <span>{label}</span>
    <textarea name="text" rows={5} required />
  </label>
);

function Actions({ of: { id, state } }: { of: Agent }): VNode {
  const stop = async () => {
    const { compensations } = await post<StopResult>(path`/agents/${id}/stop`);
    if (!compensations.length) return;
    return (
      <>
        <p>Stopped. These effects can be undone.</p>
        <Effects of={compensations} />
      </>
    );
  };
  return (
    <>
      {state !== "stopped" && (
        <Action
          label="Send"
          title="Send a message"
          tone="primary"
          run={async (body) => void (await post(path`/agents/${id}/messages`, body))}
        >
          <Text label="Message" />
        </Action>
      )}
      <Action
        label={state === "stopped" ? "List what can be undone" : "Stop"}
        title="Stop the agent"
        tone={state === "stopped" ? undefined : "danger"}
        run={stop}
      >
        {state !== "stopped" && (
          <p>This cancels its calls, revokes what it has delegated and removes its sandboxes. It keeps its memory.</p>
        )}
      </Action>
    </>
  );
}

function Question({ of: { id, subject, question } }: { of: Agent }): VNode {
  const run = async ({ text }: Fields) => void (await post(path`/agents/${id}/answer`, { text, question: subject }));
  const answer = (
    <Action label="Answer" tone="primary" run={run} key={subject}>
      <Block>{question ?? ""}</Block>
      <Text label="Your answer" />
    </Action>
  );
  return (
    <Section title="It asks" actions={answer}>
      <Block>{question ?? ""}</Block>
    </Section>
  );
}

const trigger = ({ trigger: it, due_at, path }: TriggerState): VNode => (
  <div>
    {it?.name} <span class="dim">{path ? `POST ${path}` : <Time at={due_at} />}</span>
  </div>
);

export function AgentPage({ id, query }: Route & { id: string }): VNode {
  const live = useGet<Agent>(path`/agents/${id}`, {}, 3);
  const draw = (it: Agent) => (
    <>
      <Problem>{it.problem}</Problem>
      {it.question && <Question of={it} />}
      <div class="columns">
        <Section title="Turns">
          <Turns id={it.id} page={query.page} />
        </Section>
        <div>
          <Section title="Details" actions={<a href={href(["audit"], { sandbox: it.id })}>Audit log</a>}>
            <Facts
              of={{
                Id: <code>{it.id}</code>,
                Goal: it.manifest?.goal,
                Model: it.manifest?.model?.name,
                Version: it.version,
                "Waits for": waitOf(it),
                Parent: it.parent && <Id of={it.parent} />,
                History: it.history.length > 0 && <Tags of={it.history} />,
                Triggers: it.triggers.length > 0 && it.triggers.map(trigger),
              }}
            />
          </Section>
          <Section title="Budget">
            <Budgets of={it.id} />
          </Section>
          {it.manifest && (
            <details>
              <summary>Manifest</summary>
              <Block>{json(it.manifest)}</Block>
            </details>
          )}
        </div>
      </div>
    </>
  );
  const { data } = live;
  return (
    <Page
      title={data?.name ?? id}
      status={data && <Badge of={data.state} />}
      actions={useMay("change") && data && <Actions of={data} />}
    >
      <Loaded live={live}>{draw}</Loaded>
    </Page>
  );
}
