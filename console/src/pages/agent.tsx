// One hosted agent: what it waits for, its turns, and talking to it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { useMay } from "../api/caller";
import { path, post } from "../api/client";
import { useGet } from "../api/live";
import type { Agent, StopResult, TriggerState, Turn, TurnList } from "../api/types";
import { href, type Route } from "../route";
import { json } from "../text";
import { Action, type Fields } from "../ui/action";
import { Budgets } from "../ui/budget";
import { Effects } from "../ui/decisions";
import { Empty, Loaded, Page, Problem, Section } from "../ui/page";
import { Badge, Block, Facts, Id, Tags, Time } from "../ui/values";
import { waitOf } from "./agents";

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
