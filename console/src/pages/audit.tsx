// The audit log, and the story of one decision.

import type { VNode } from "preact";
import { path, post, saveAs, send } from "../api/client";
import { useGet } from "../api/live";
import type { AuditVerification, Decision, DecisionList, Explanation } from "../api/types";
import { href, type Route } from "../route";
import { json, plural, size } from "../text";
import { Action } from "../ui/action";
import { Causes, Decisions, Undo, requestOf } from "../ui/decisions";
import { Filter } from "../ui/fields";
import { Loaded, Page, Problem, Section } from "../ui/page";
import { Badge, Block, Exact, Facts, Id, Tags, Time } from "../ui/values";

const KINDS = ["any", "http", "tool", "connect", "resolve", "upgrade", "condition", "api", "review", "grant"];

async function verify(): Promise<VNode> {
  const { records, problems, checkpoint } = await post<AuditVerification>("/audit/verify");
  if (problems.length) return <Problem>{problems.join("\n")}</Problem>;
  return (
    <>
      <p>{`The chain of ${plural(records, "record")} is whole. Keep this checkpoint elsewhere, to show later that the log was not rolled back.`}</p>
      <Block>{checkpoint}</Block>
    </>
  );
}

const download = async (): Promise<void> => saveAs("audit.jsonl", await (await send("/audit/export")).blob());

export function Audit({ query }: Route): VNode {
  const { sandbox, kind, verdict, until, page } = query;
  // The whole of that day, in the reader's zone.
  const end = new Date(`${until}T24:00`);
  const filter = { sandbox, kind, verdict, before: isNaN(+end) ? null : end.toISOString() };
  const live = useGet<DecisionList>("/audit", { ...filter, newest_first: true, page_token: page }, page ? 0 : 5);
  const actions = (
    <>
      <Action label="Verify" run={verify} />
      <Action label="Export" run={download} />
    </>
  );
  return (
    <Page title="Audit log" actions={actions}>
      <div class="filters">
        <Filter label="Caller" name="sandbox" query={query} placeholder="a sandbox, an agent or a key's id" />
        <Filter label="Kind" name="kind" query={query} of={KINDS} />
        <Filter label="Verdict" name="verdict" query={query} of={["any", "allow", "deny", "defer"]} />
        <Filter label="Until" name="until" query={query} type="date" />
      </div>
      <Loaded live={live}>
        {({ decisions, next_page_token: next }) => (
          <>
            <Decisions of={decisions} empty="No decision matches." />
            <div class="pager">
              {page && <a href={href(["audit"], { ...query, page: null })}>Newest</a>}
              {next && <a href={href(["audit"], { ...query, page: next })}>Older</a>}
            </div>
          </>
        )}
      </Loaded>
    </Page>
  );
}

function Story({ of: story, decision: it }: { of: Explanation; decision: Decision }): VNode {
  const rules = Object.entries(story.rules).map(([name, text]) => `// ${name}\n${text}`);
  return (
    <>
      <Exact>{requestOf(it) + (it.arguments == null ? "" : ` ${JSON.stringify(it.arguments, null, 2)}`)}</Exact>
      <Facts
        of={{
          When: <Time at={it.time} isExact />,
          Reason: it.reason,
          Detail: it.detail,
          Caller: it.sandbox && <Id of={it.sandbox} />,
          Key: it.key && <code>{it.key}</code>,
          "Since snapshot": it.snapshot && (
            <a href={href(["sandboxes", it.sandbox, "tree"], { node: it.snapshot })}>{it.snapshot}</a>
          ),
          Goal: story.grant?.goal,
          "The caller says": it.intent && <q>{it.intent}</q>,
          "Its process": it.process && <code>{it.process}</code>,
          Effect: it.effect && <Badge of={it.effect} />,
          "Secret added": it.secret && `${it.secret}, version ${it.secret_version}`,
          "It had read": it.history.length > 0 && <Tags of={it.history} />,
          "It left the labels": it.marks.length > 0 && <Tags of={it.marks} />,
          Policy: Boolean(it.policy_version) && `version ${it.policy_version}`,
          Approval: it.approval && (
            <>
              <Id of={it.approval} /> {story.approval && <Badge of={story.approval.state} />}
            </>
          ),
          "Decided by": it.approver ?? story.approval?.approver,
          Outcome: it.outcome ?? story.approval?.outcome,
          "It was given": it.input_digest && `${size(it.input_bytes ?? 0)}, BLAKE3 ${it.input_digest}`,
          Cost: [it.usd && `$${it.usd}`, it.tokens && plural(it.tokens, "token")].filter(Boolean).join(", "),
        }}
      />
      <Causes of={story} />
      {story.related.length > 0 && (
        <Section title="Other records of this call">
          <Decisions of={story.related} />
        </Section>
      )}
      {rules.length > 0 && (
        <Section title="The policy's statements">
          <Block>{rules.join("\n\n")}</Block>
        </Section>
      )}
      {story.grant && (
        <Section title="The grant that it was decided by">
          <Block>{json(story.grant)}</Block>
        </Section>
      )}
    </>
  );
}

export function Why({ id }: { id: string }): VNode {
  const live = useGet<Explanation>(path`/audit/${id}`, {}, 0);
  const decision = live.data?.decision;
  return (
    <Page title="Why" status={decision && <Badge of={decision.verdict} />} actions={decision && <Undo of={decision} />}>
      <Loaded live={live}>{(it) => it.decision && <Story of={it} decision={it.decision} />}</Loaded>
    </Page>
  );
}
