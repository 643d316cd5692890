// What is spent of the budgets that a sandbox, an agent or a key spends from.

import type { VNode } from "preact";
import { path } from "../api/client";
import { useGet } from "../api/live";
import type { Account, Budget, Spending } from "../api/types";
import { count } from "../text";
import { Empty, Loaded } from "./page";
import { Facts, Id, Meter } from "./values";

const dollars = (amount: number): string =>
  `$${amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 })}`;

function Amounts({ of: { holder, limit, spent }, own }: { of: Account; own: string }): VNode {
  const meter = (name: keyof Budget, show = count) =>
    limit?.[name] != null && <Meter used={Number(spent?.[name] ?? 0)} limit={Number(limit[name])} show={show} />;
  return (
    <Facts
      of={{
        "Shared with": holder !== own && <Id of={holder} />,
        Money: meter("usd", dollars),
        Tokens: meter("tokens"),
        Requests: meter("requests"),
        "Irreversible effects": meter("irreversible"),
      }}
    />
  );
}

export const Budgets = ({ of }: { of: string }): VNode => (
  <Loaded live={useGet<Spending>(path`/sandboxes/${of}/budget`, {}, 10)}>
    {({ accounts }) => {
      const limited = accounts.filter((it) => Object.values(it.limit ?? {}).some((limit) => limit != null));
      return limited.length ? limited.map((it) => <Amounts of={it} own={of} />) : <Empty>It has no budget.</Empty>;
    }}
  </Loaded>
);
