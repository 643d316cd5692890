//! What a sandbox has spent, and the prices of models.

use crate::{
    args::{Format, PricesCommand},
    client::{Answer, Client},
    files, output,
};
use anyhow::{Result, ensure};
use coppice_proto::api::{Account, Budget, Empty, Prices, SandboxRef};
use toml::Value;

/// The API takes these as text, and a file may have them as numbers.
const DOLLARS: [&str; 4] = ["input", "output", "cache_read", "cache_write"];

pub async fn show(mut client: Client, sandbox: String, format: Format) -> Result<()> {
    let spending = client.get_spending(SandboxRef { sandbox }).await.answer()?;
    output::show(format, &spending, |it| {
        output::table(["HOLDER", "REQUESTS", "TOKENS", "USD", "IRREVERSIBLE"], it.accounts.iter().map(row))
    })
}

/// What is spent is over its limit, if it has one.
fn row(account: &Account) -> [String; 5] {
    let part = |pick: fn(&Budget) -> Option<String>| match (
        account.spent.as_ref().and_then(pick),
        account.limit.as_ref().and_then(pick),
    ) {
        (spent, Some(limit)) => format!("{}/{limit}", spent.as_deref().unwrap_or("0")),
        (spent, None) => output::or_dash(&spent),
    };
    [
        account.holder.clone(),
        part(|it| Some(it.requests?.to_string())),
        part(|it| Some(it.tokens?.to_string())),
        part(|it| it.usd.clone()),
        part(|it| Some(it.irreversible?.to_string())),
    ]
}

pub async fn prices(mut client: Client, command: PricesCommand) -> Result<()> {
    match command {
        PricesCommand::Set { file } => {
            let prices: Prices = files::read("the prices", &file, |text| {
                ensure!(!text.trim().is_empty(), "it is empty; to remove every price, write `prices = []`");
                let is_single = text.lines().any(|line| line.trim() == "[prices]");
                ensure!(!is_single, "write `[[prices]]`, with two brackets");
                let mut table: toml::Table = toml::from_str(&text)?;
                let prices = table.get_mut("prices").and_then(Value::as_array_mut).into_iter().flatten();
                for (name, value) in prices.filter_map(Value::as_table_mut).flatten() {
                    if DOLLARS.contains(&name.as_str()) && (value.is_float() || value.is_integer()) {
                        *value = value.to_string().into();
                    }
                }
                Ok(table.try_into()?)
            })?;
            Ok(client.set_prices(prices).await.answer().map(drop)?)
        }
        PricesCommand::Show(format) => {
            let prices = client.get_prices(Empty {}).await.answer()?;
            let text = output::toml(&prices)?;
            output::show(format, &prices, |_| text)
        }
    }
}
