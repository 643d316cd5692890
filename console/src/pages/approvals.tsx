// The inbox of deferred calls, and deciding one.

import type { VNode } from "preact";
import { useContext } from "preact/hooks";
import { SignedIn, useMay } from "../api/caller";
import { path, post } from "../api/client";
import { useGet } from "../api/live";
import { useNames } from "../api/names";
import type { Approval, ApprovalList, Explanation, HeldRequest } from "../api/types";
import { href, type Route } from "../route";
import { Action, type Fields } from "../ui/action";
import { Causes } from "../ui/decisions";
import { Field, Filter } from "../ui/fields";
import { Empty, Loaded, Page, Section } from "../ui/page";
import { Badge, Exact, Facts, Id, Tags, Time } from "../ui/values";

const STATES = ["pending", "all", "held", "done", "denied", "expired", "dropped", "unknown"];

const REASONS: Record<string, string> = {
  approval_required: "The grant, or the tool's terms, ask for an approval.",
  history_defers: "The caller has read something after which this needs an approval.",
  policy_defers: "The team's policy asks for an approval.",
  speculative_branch: "The sandbox is a speculative branch, so this waits until it is committed.",
};

export function Approvals({ query }: Route): VNode {
  const live = useGet<ApprovalList>("/approvals", { state: query.state, page_token: query.page }, 3);
  const mayInspect = useMay("inspect");
  const names = useNames(live.data?.approvals.map((it) => it.holder) ?? []);
  const card = (it: Approval) => (
    <li key={it.id}>
      <a class="card" href={href(mayInspect ? ["approvals", it.id] : ["audit", it.decision])}>
        <code class="clipped">{it.summary}</code>
        {it.goal && <span class="clipped">{it.goal}</span>}
        <span class="tags">
          <Badge of={it.effect} />
          {it.state !== "pending" && <Badge of={it.state} />}
          <span class="dim">
            asked <Time at={it.created_at} /> by {names[it.holder] ?? it.holder}
          </span>
        </span>
      </a>
    </li>
  );
  return (
    <Page title="Approvals">
      <div class="filters">
        <Filter label="State" name="state" query={query} of={STATES} />
      </div>
      <Loaded live={live}>
        {({ approvals, next_page_token: page }) => (
          <>
            {approvals.length ? (
              <ul class="cards">{approvals.map(card)}</ul>
            ) : (
              <Empty>{query.state ? "No call matches." : "Nothing waits for an approval."}</Empty>
            )}
            {page && <a href={href(["approvals"], { ...query, page })}>Next page</a>}
          </>
        )}
      </Loaded>
    </Page>
  );
}

/** Each part has a box of its own, so that none can pass for another. */
function Request({ of: it }: { of: HeldRequest }): VNode {
  const part = (title: string, text: string | null) =>
    text && (
      <>
        <h3>{title}</h3>
        <Exact>{text}</Exact>
      </>
    );
  return (
    <Section title="The exact request">
      <Exact>{it.tool ?? `${it.method} ${it.url}`}</Exact>
      {part("Arguments", it.tool && JSON.stringify(it.arguments ?? {}, null, 2))}
      {part("Headers", it.headers.join("\n"))}
      {part("Body", it.body)}
      {part("Body, which is not text, in base64", it.body_base64)}
    </Section>
  );
}

function Verdict({ of: { id, digest } }: { of: Approval }): VNode {
  const review =
    (verb: string) =>
    async ({ comment }: Fields) =>
      void (await post(path`/approvals/${id}/${verb}`, { digest, comment }));
  return (
    <div class="verdict">
      <Action label="Deny" tone="danger" run={review("deny")}>
        <Field label="Why, for the caller" name="comment" placeholder="optional" maxLength={500} />
      </Action>
      <Action label="Approve" tone="primary" run={review("approve")} />
    </div>
  );
}

/** The buttons come after the request, so that they cannot be reached without passing all of it. */
function Call({ of: it, children }: { of: Approval; children: VNode }): VNode {
  const why = useGet<Explanation>(path`/audit/${it.decision}`, {}, 0);
  const names = useNames([it.holder]);
  const { process, history = [], secret } = why.data?.decision ?? {};
  return (
    <>
      <Facts
        of={{
          Goal: it.goal ?? <span class="dim">Its grant states none.</span>,
          "The caller says": it.intent && <q>{it.intent}</q>,
          Caller: <Id of={it.holder} name={names[it.holder]} />,
          "Its process": process && <code>{process}</code>,
          "It has read": history.length > 0 && <Tags of={history} />,
          Effect: <Badge of={it.effect} />,
          "Secret added": secret,
          "Deferred because": <a href={href(["audit", it.decision])}>{REASONS[it.reason] ?? it.reason}</a>,
          Expires: it.state === "pending" && <Time at={it.deadline} />,
          "Decided by": it.approver && <code>{it.approver}</code>,
          Comment: it.comment,
          Outcome: it.outcome?.replace(/^\d{3}$/, "The upstream answered $&"),
        }}
      />
      {it.request && <Request of={it.request} />}
      {children}
      <Loaded live={why}>{(story) => <Causes of={story} />}</Loaded>
    </>
  );
}

export function ApprovalPage({ id }: { id: string }): VNode {
  const [live, mayReview] = [useGet<Approval>(path`/approvals/${id}`, {}, 3), useMay("review")];
  const own = useContext(SignedIn).key?.id;
  const ending = ({ approver, state }: Approval) =>
    `${approver ? `${approver === own ? "You" : "Someone else"} ${state === "denied" ? "denied" : "approved"} it. ` : ""}Its state is ${state}.`;
  const draw = (it: Approval) => (
    <Call of={it}>
      {it.state === "pending" && mayReview ? (
        <Verdict of={it} />
      ) : (
        <p class="verdict" role="status">
          <span>{it.state === "pending" ? "An approver or an admin decides it." : ending(it)}</span>
          <a href={href(["approvals"])}>Back to the inbox</a>
        </p>
      )}
    </Call>
  );
  return (
    <Page title="Approval" status={live.data && <Badge of={live.data.state} />}>
      <Loaded live={live}>{draw}</Loaded>
    </Page>
  );
}
