//! Reserving a call's cost from every budget that its caller spends from, and settling it.

use super::{ledger::Unanswered, prices::Rates};
use crate::{
    Result, Service,
    catalog::{AccountRow, Amounts},
    service::{
        Caller, check,
        json::{from_json, to_json},
    },
};
use coppice_policy::{Budget, Denial, Objection};
use coppice_proto::{
    Code, api,
    node::{Answer, Cost, Settlement, Tokens},
};
use serde::{Deserialize, Serialize};

const DEFAULT_OUTPUT: u64 = 32_768;
/// A gate gets at most this part of the requests that are left, so that others' are not refused while it has them.
const BLOCK_SHARE: u64 = 256;
const NAMES: Amounts<&str> = ["requests", "tokens", "usd", "irreversible"];

/// What was reserved. The gate keeps it, signed, so a reservation needs no row.
#[derive(Default, Serialize, Deserialize)]
struct Ticket {
    holder: String,
    amounts: Amounts<u64>,
    rates: Rates,
    most_output: u64,
}

/// Any more could overflow a sum, and fits no budget.
fn signed(amount: u64) -> i64 {
    amount.min(Budget::MOST + 1) as i64
}

impl Service {
    /// Its own, then its ancestors'.
    pub(in crate::service) async fn accounts_of(&self, holder: &str) -> Result<Vec<AccountRow>> {
        let mut line = self.catalog.line_of(holder).await?;
        line.retain(|it| Budget::of(it.limits()).is_set());
        Ok(line)
    }

    /// Fails if the budgets could not bear it now.
    async fn quote(&self, holder: &str, cost: Cost) -> Result<(Vec<AccountRow>, Ticket), Unanswered> {
        let accounts = self.accounts_of(holder).await?;
        let left: Amounts<u64> =
            std::array::from_fn(|at| accounts.iter().map(|it| it.left()[at]).min().unwrap_or(u64::MAX));
        let requests = cost.requests.min(left[0] / BLOCK_SHARE).max(1);
        let mut ticket = Ticket {
            holder: holder.into(),
            amounts: [requests, 0, cost.micro_usd, cost.irreversible],
            ..Ticket::default()
        };
        if let Some(model) = cost.model {
            let price = self.price_of(&model.name).await?;
            if price.is_none() && accounts.iter().any(|it| Budget::of(it.limits()).usd.is_some()) {
                return Err(Objection::new(Denial::ModelNotPriced, &model.name).into());
            }
            let (rates, limit) = price.unwrap_or_default();
            let output =
                model.output_tokens.or(limit).unwrap_or(DEFAULT_OUTPUT).saturating_mul(model.choices);
            let most = Tokens { input: model.input_tokens, output, ..Tokens::default() };
            (ticket.amounts[1], ticket.amounts[2]) =
                (most.input.saturating_add(output), rates.at_worst().cost(most));
            (ticket.rates, ticket.most_output) = (rates, output);
        }
        match (0..NAMES.len()).find(|at| ticket.amounts[*at] > left[*at]) {
            Some(at) => {
                Err(Objection::new(Denial::BudgetExhausted, format!("too little is left of `{}`", NAMES[at]))
                    .into())
            }
            None => Ok((accounts, ticket)),
        }
    }

    pub(in crate::service) async fn check_affordable(
        &self,
        holder: &str,
        cost: Cost,
    ) -> Result<(), Unanswered> {
        self.quote(holder, cost).await.map(drop)
    }

    pub(super) async fn reserve(&self, holder: &str, cost: Cost) -> Result<Answer, Unanswered> {
        let (accounts, ticket) = self.quote(holder, cost).await?;
        if !self.catalog.charge(&accounts, ticket.amounts.map(signed), false).await? {
            return Err(Denial::BudgetExhausted.into());
        }
        let text = to_json(&ticket);
        let signature = self.vault.sign(&format!("ticket {text}"));
        Ok(Answer { ticket: format!("{signature} {text}"), requests: ticket.amounts[0], ..Answer::default() })
    }

    pub(super) async fn settle_ticket(&self, settlement: Settlement) -> Result<()> {
        let signed_text = settlement
            .ticket
            .split_once(' ')
            .filter(|(signature, text)| self.vault.has_signed(&format!("ticket {text}"), signature));
        let ticket: Ticket =
            from_json(signed_text.ok_or_else(|| Code::InvalidArgument.because("that is no ticket"))?.1);
        let mut used = if settlement.unsent { [0; 4] } else { ticket.amounts };
        used[0] = ticket.amounts[0].saturating_sub(settlement.unused_requests);
        if let Some(mut it) = settlement.tokens {
            if it.estimated {
                it.output = it.output.min(ticket.most_output);
            }
            used[1] =
                [it.input, it.output, it.cache_read, it.cache_write].into_iter().fold(0, u64::saturating_add);
            used[2] = ticket.rates.cost(it);
        }
        let change = std::array::from_fn(|at| signed(used[at]) - signed(ticket.amounts[at]));
        self.catalog.charge(&self.accounts_of(&ticket.holder).await?, change, true).await.map(drop)
    }
}

impl Caller {
    pub async fn get_spending(self, request: api::SandboxRef) -> Result<api::Spending> {
        let holder = match &request.sandbox {
            key if key.starts_with("ky") && check::is_id(key) => self.key(key).await?.id,
            sandbox => self.sandbox_or_agent(sandbox).await?,
        };
        let accounts = self.service.accounts_of(&holder).await?;
        let shown = |amounts| Some(from_json(&to_json(&Budget::of(amounts))));
        let account = |row: AccountRow| {
            let spent = std::array::from_fn(|at| row.limits()[at].map(|_| row.spent()[at]));
            api::Account { limit: shown(row.limits()), spent: shown(spent), holder: row.id }
        };
        Ok(api::Spending { accounts: accounts.into_iter().map(account).collect() })
    }
}
