// One sandbox: what can be done to it, and its tabs.

import type { VNode } from "preact";
import { useRef } from "preact/hooks";
import { useMay } from "../../api/caller";
import { path, post, remove } from "../../api/client";
import { useGet } from "../../api/live";
import type { ForkResult, Log as Text, Sandbox, Snapshot } from "../../api/types";
import { go, href, type Route } from "../../route";
import { Action, type Fields } from "../../ui/action";
import { Field } from "../../ui/fields";
import { Log } from "../../ui/log";
import { Empty, Loaded, Page, Problem } from "../../ui/page";
import { State } from "../sandboxes";
import { Files } from "./files";
import { Forks } from "./node";
import { Overview } from "./overview";
import { Terminal } from "./terminal";
import { Tree } from "./tree";

const TABS = ["Overview", "Terminal", "Files", "Logs", "Tree"];
/** These reach into the guest. */
const INSIDE = ["terminal", "files"];

const Logs = ({ id }: { id: string }): VNode => (
  <Loaded live={useGet<Text>(path`/sandboxes/${id}/logs`, {}, 2)}>
    {({ text }) => (text ? <Log>{text}</Log> : <Empty>Its log is empty.</Empty>)}
  </Loaded>
);

function Actions({ of: { id, name, state } }: { of: Sandbox }): VNode {
  const act = (verb: string) => async () => void (await post(path`/sandboxes/${id}/${verb}`));
  const fork = async ({ count }: Fields) => {
    const { sandboxes } = await post<ForkResult>(path`/sandboxes/${id}/fork`, { count: Number(count) });
    return <Forks of={sandboxes} />;
  };
  const snapshot = async (body: Fields) => {
    const it = await post<Snapshot>(path`/sandboxes/${id}/snapshots`, body);
    return (
      <p>
        Took <a href={href(["sandboxes", id, "tree"], { node: it.id })}>{it.name ?? it.id}</a>
      </p>
    );
  };
  const isWhole = state === "running" || state === "paused";
  return (
    <>
      {isWhole && (
        <Action label="Snapshot" run={snapshot}>
          <Field label="Name" name="name" placeholder="optional" />
        </Action>
      )}
      {isWhole && (
        <Action label="Fork" run={fork}>
          <Field label="How many" name="count" type="number" min={1} max={64} defaultValue="1" required />
        </Action>
      )}
      {isWhole && (
        <Action label={state === "paused" ? "Resume" : "Pause"} run={act(state === "paused" ? "resume" : "pause")} />
      )}
      <Action label="Remove" tone="danger" run={() => remove(path`/sandboxes/${id}`).then(() => go(["sandboxes"]))}>
        <p>{`This ends ${name ?? id}, and what it has written since its last snapshot is lost. Its snapshots stay.`}</p>
      </Action>
    </>
  );
}

export function SandboxPage({ id, parts, query }: Route & { id: string }): VNode {
  const live = useGet<Sandbox>(path`/sandboxes/${id}`, {}, 2);
  const [tab, mayChange] = [
    TABS.map((it) => it.toLowerCase()).find((it) => it === parts[2]) ?? "overview",
    useMay("change"),
  ];
  // A shell lasts while the user looks at the other tabs.
  const [hasShell, shell] = [useRef(false), useRef<string>()];
  hasShell.current ||= tab === "terminal";
  if (live.code === "sandbox_not_found") {
    return (
      <Page title={live.data?.name ?? id}>
        <Empty>
          {live.data ? "It has been removed." : "There is no such sandbox, or it has been removed."}{" "}
          <a href={href(["audit"], { sandbox: live.data?.id ?? id })}>The audit log</a> keeps what one did, by its id.
        </Empty>
      </Page>
    );
  }
  const draw = (it: Sandbox) => {
    const canEnter = mayChange && it.state === "running";
    return (
      <>
        <Problem>{it.error?.message}</Problem>
        <nav class="tabs" aria-label="Views">
          {TABS.filter((name) => mayChange || !INSIDE.includes(name.toLowerCase())).map((name) => (
            <a href={href(["sandboxes", id, name.toLowerCase()])} aria-current={name.toLowerCase() === tab && "page"}>
              {name}
            </a>
          ))}
          <a href={href(["audit"], { sandbox: it.id })}>Audit log</a>
        </nav>
        {INSIDE.includes(tab) && !canEnter && (
          <Empty>
            {mayChange ? `The sandbox is ${it.state}, and must be running for this.` : "That takes a member's key."}
          </Empty>
        )}
        {hasShell.current && canEnter && (
          <Terminal key={it.generation} id={it.id} shell={shell} isShown={tab === "terminal"} />
        )}
        {tab === "overview" && <Overview of={it} />}
        {tab === "files" && canEnter && <Files id={it.id} query={query} />}
        {tab === "logs" && <Logs id={it.id} />}
        {tab === "tree" && <Tree of={it} query={query} />}
      </>
    );
  };
  return (
    <Page
      title={live.data?.name ?? id}
      status={live.data && <State of={live.data} />}
      actions={live.data && mayChange && <Actions of={live.data} />}
    >
      <Loaded live={live}>{draw}</Loaded>
    </Page>
  );
}
