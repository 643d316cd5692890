//! The price table, and what tokens cost by it.

use crate::{
    Result, Service,
    service::{
        Caller, check,
        json::{from_json, to_json},
    },
};
use coppice_policy::{Usd, is_like};
use coppice_proto::{api, node::Tokens};
use serde::{Deserialize, Serialize};

const DOCUMENT: &str = "prices";
const MAX_PRICES: usize = 2000;

/// Millionths of a dollar for a million tokens: of input, of output, read from a cache, and written to one.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Rates([u64; 4]);

impl Rates {
    fn of(price: &api::Price) -> Result<Rates> {
        let read = |part: &str, text: &String| {
            text.parse()
                .map(|Usd(micros)| micros)
                .map_err(|why| check::invalid(format!("`{part}` of {}: {why}", price.model)))
        };
        let [cache_read, cache_write] =
            [&price.cache_read, &price.cache_write].map(|it| it.as_ref().unwrap_or(&price.input));
        Ok(Rates([
            read("input", &price.input)?,
            read("output", &price.output)?,
            read("cache_read", cache_read)?,
            read("cache_write", cache_write)?,
        ]))
    }

    /// In millionths of a dollar, rounded up.
    pub fn cost(self, Tokens { input, output, cache_read, cache_write, .. }: Tokens) -> u64 {
        let parts = self.0.into_iter().zip([input, output, cache_read, cache_write]);
        let sum =
            parts.fold(0_u128, |sum, (rate, count)| sum.saturating_add(u128::from(rate) * u128::from(count)));
        sum.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
    }

    /// As if all input were of the dearest kind.
    pub fn at_worst(self) -> Rates {
        let [input, output, cache_read, cache_write] = self.0;
        Rates([input.max(cache_read).max(cache_write), output, 0, 0])
    }
}

impl Service {
    async fn prices(&self) -> Result<api::Prices> {
        Ok(self.catalog.document("", DOCUMENT).await?.as_deref().map(from_json).unwrap_or_default())
    }

    /// With its limit on output, if the table has one.
    pub(super) async fn price_of(&self, model: &str) -> Result<Option<(Rates, Option<u64>)>> {
        let matching = self.prices().await?.prices.into_iter().filter(|it| is_like(model, &it.model));
        matching
            .max_by_key(|it| it.model.len())
            .map(|it| Ok((Rates::of(&it)?, it.max_output_tokens)))
            .transpose()
    }
}

impl Caller {
    pub async fn get_prices(self, _: api::Empty) -> Result<api::Prices> {
        self.service.prices().await
    }

    pub async fn set_prices(self, table: api::Prices) -> Result<api::Prices> {
        self.need_operator()?;
        check::within("the number of prices", table.prices.len(), 0..=MAX_PRICES)?;
        for (at, price) in table.prices.iter().enumerate() {
            check::within("the length of a model's name", price.model.len(), 1..=256)?;
            check::within("max_output_tokens", price.max_output_tokens.unwrap_or(1), 1..=1 << 32)?;
            Rates::of(price)?;
            if table.prices[..at].iter().any(|other| other.model == price.model) {
                return Err(check::invalid(format!(
                    "the model {} has two prices",
                    check::quoted(&price.model)
                )));
            }
        }
        self.service.catalog.put_document("", DOCUMENT, Some(&to_json(&table))).await.map(|()| table)
    }
}
