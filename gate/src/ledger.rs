//! What a gate cannot settle alone, since other gates share it: budgets and history labels.

use crate::{Action, Charter, Gate, Refusal, record::Cleared};
use coppice_policy::{Denial, Effect, Labels, Objection};
use coppice_proto::node::{Answer, Cost, Marks, ModelCall, Question, Settlement, Tokens, question::Kind};
use futures_util::future::BoxFuture;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

/// For the questions that wait for nobody.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);
const BLOCK_LIFETIME: Duration = Duration::from_secs(1);
const MAX_BLOCK: u64 = 4096;

/// Asks the control plane. `None` if there is no answer.
pub type Ledger = Arc<dyn Fn(Question) -> BoxFuture<'static, Option<Answer>> + Send + Sync>;

/// Requests that are paid for and not yet made.
#[derive(Default)]
pub(crate) struct Block(Mutex<Prepaid>);

#[derive(Default)]
struct Prepaid {
    ticket: String,
    /// The digest of the grant that they were paid under.
    grant: String,
    left: u64,
    /// How many to ask for next. It grows while blocks are used up.
    appetite: u64,
}

/// What has been set aside for one call. It goes back if this is dropped before the call is sent.
#[derive(Default)]
pub(crate) struct Reservation(Option<(Ledger, String, String)>);

impl Reservation {
    fn settle(&mut self, settlement: Settlement) {
        if let Some((ledger, sandbox, ticket)) = self.0.take() {
            let kind = Some(Kind::Settle(Settlement { ticket, ..settlement }));
            tokio::spawn(ledger(Question { sandbox, kind, ..Question::default() }));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.settle(Settlement { unused_requests: 1, unsent: true, ..Settlement::default() });
    }
}

/// The reservation of a call that may have been sent. It stays spent unless it is settled.
pub(crate) struct Charge(Reservation);

impl Charge {
    pub fn settle(mut self, tokens: Tokens) {
        self.0.settle(Settlement { tokens: Some(tokens), ..Settlement::default() });
    }

    /// The call never left after all.
    pub fn refund(mut self) {
        drop(std::mem::take(&mut self.0));
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.0 = None;
    }
}

impl Action {
    /// As much of the call's cost as its budget counts. `None` if that is nothing.
    pub fn cost(&self, model: Option<ModelCall>) -> Option<Cost> {
        let budget = self.basis.charter.mandate.grant.budget;
        let irreversible = (budget.irreversible.is_some() && self.effect() == Effect::Irreversible).into();
        let micro_usd = budget.usd.and(self.record.usd).map_or(0, |it| it.0);
        let cost = Cost { requests: 1, irreversible, micro_usd, model };
        (budget.requests.is_some() || !is_one_request(&cost)).then_some(cost)
    }
}

fn is_one_request(cost: &Cost) -> bool {
    *cost == Cost { requests: 1, ..Cost::default() }
}

impl Gate {
    /// Any change of grant or standing in the answer is in force when this returns.
    pub(crate) async fn consult(
        &self,
        kind: Kind,
        process: &str,
        patience: Duration,
    ) -> Result<Answer, Objection> {
        let ledger = self.ledger.as_ref().ok_or(Denial::LedgerUnavailable)?;
        let question = Question {
            sandbox: self.charter().mandate.holder.clone(),
            kind: Some(kind),
            process: process.into(),
        };
        let mut answer =
            timeout(patience, ledger(question)).await.ok().flatten().ok_or(Denial::LedgerUnavailable)?;
        if let Some(grant) = answer.grant.take() {
            self.take(Charter::read(&self.team, &grant).map_err(|_| Denial::LedgerUnavailable)?);
        }
        match answer.denial.as_deref().map(|code| Denial::named(code).unwrap_or(Denial::LedgerUnavailable)) {
            Some(denial) => Err(Objection { denial, detail: answer.comment }),
            None => Ok(answer),
        }
    }

    /// Reserves an allowed call's cost, stores the labels that it leaves, and records it.
    pub(crate) async fn pay_and_clear<T>(
        &self,
        mut action: Action,
        permit: T,
        marks: Labels,
        model: Option<ModelCall>,
    ) -> Result<(Cleared<T>, Charge), Refusal> {
        let paid = async {
            let reservation = match action.cost(model) {
                None => Reservation::default(),
                Some(cost) if is_one_request(&cost) => self.reserve_request(&action.basis.charter).await?,
                Some(cost) => {
                    self.reservation(Box::pin(self.consult(Kind::Reserve(cost), "", PATIENCE)).await?.ticket)
                }
            };
            let labels = Vec::from_iter(action.basis.new_among(&marks));
            if !labels.is_empty() {
                Box::pin(self.consult(Kind::Mark(Marks { labels }), "", PATIENCE)).await?;
            }
            Ok::<_, Objection>(reservation)
        };
        let reservation = match paid.await {
            Ok(reservation) => reservation,
            Err(objection) => return Err(self.refuse(action, objection).await),
        };
        action.record.marks = marks;
        Ok((self.clear(action, permit).await?, Charge(reservation)))
    }

    fn reservation(&self, ticket: String) -> Reservation {
        Reservation(self.ledger.clone().map(|ledger| (ledger, self.charter().mandate.holder.clone(), ticket)))
    }

    async fn reserve_request(&self, charter: &Charter) -> Result<Reservation, Objection> {
        let mut prepaid = self.block.0.lock().await;
        if prepaid.left > 0 && prepaid.grant == charter.digest {
            prepaid.left -= 1;
            return Ok(Reservation::default());
        }
        let cost = Cost { requests: prepaid.appetite.max(1), ..Cost::default() };
        let Answer { ticket, requests, .. } =
            Box::pin(self.consult(Kind::Reserve(cost), "", PATIENCE)).await?;
        let give_back = |mut reservation: Reservation, unused_requests| match unused_requests {
            0 => reservation.0 = None,
            _ => reservation.settle(Settlement { unused_requests, ..Settlement::default() }),
        };
        let (left, appetite) = (requests.saturating_sub(1), MAX_BLOCK.min(4 * requests));
        let next = Prepaid { ticket: ticket.clone(), grant: charter.digest.clone(), left, appetite };
        let last = std::mem::replace(&mut *prepaid, next);
        give_back(self.reservation(last.ticket), last.left);

        let (block, rest, own) =
            (self.block.clone(), Charge(self.reservation(ticket.clone())), ticket.clone());
        tokio::spawn(async move {
            sleep(BLOCK_LIFETIME).await;
            let (mut prepaid, mut rest) = (block.0.lock().await, rest);
            if prepaid.ticket == own {
                give_back(std::mem::take(&mut rest.0), std::mem::take(&mut *prepaid).left);
            }
        });
        Ok(self.reservation(ticket))
    }
}
