//! From the `[database]` keys to where the catalog is.

use super::{
    addresses,
    config::{self, Config},
    master_key,
};
use crate::data_dir::DataDir;
use anyhow::{Context, Result, ensure};
use coppice_control_plane::{Database, Records};
use std::net::SocketAddr;
use url::Url;

pub const CATALOG: &str = "catalog.db";
const DEFAULT_PORT: u16 = 5432;
/// The driver ignores any other, such as a mistyped `sslmode`.
const PARAMETERS: &str =
    "sslmode sslrootcert sslcert sslkey host hostaddr port dbname user password application_name options";

pub fn file(data: &DataDir) -> Database {
    Database::File(data.join(CATALOG))
}

pub fn postgres(config: &config::Database) -> Result<Database> {
    let url = config.url.clone().context("a cluster needs PostgreSQL; set database.url")?;
    for (name, _) in parse(&url)?.query_pairs() {
        let is_known = PARAMETERS.split(' ').any(|known| known == name);
        ensure!(is_known, "database.url has the parameter {name:?}, and takes only these: {PARAMETERS}");
    }
    Ok(Database::Postgres { url, connections: config.connections.map(u32::from) })
}

/// The message leaves the URL out, since it holds a password.
fn parse(url: &str) -> Result<Url> {
    Url::parse(url).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql")).context(
        "database.url must be postgres://USER:PASSWORD@HOST:PORT/NAME, with the password percent-encoded",
    )
}

/// There are none for a file or a Unix socket.
pub fn addresses(database: &Database) -> Result<Vec<SocketAddr>> {
    let Database::Postgres { url, .. } = database else { return Ok(Vec::new()) };
    let url = parse(url)?;
    let option = |name| url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned());
    let host = option("hostaddr").or_else(|| option("host"));
    let port = option("port").and_then(|port| port.parse().ok()).or(url.port()).unwrap_or(DEFAULT_PORT);
    match host.as_deref().or(url.host_str()) {
        Some(host) if !host.starts_with(['/', '%']) => addresses::resolve(host, port).context("database.url"),
        _ => Ok(Vec::new()),
    }
}

pub async fn operator_key(config: Config) -> Result<String> {
    let database = postgres(&config.database)?;
    let (records, _) =
        Records::open(&database, &master_key::shared(config.server.master_key.as_deref())?).await?;
    Ok(records.operator_key().await?)
}
