//! `coppice server`: one replica of a cluster's control plane.

use super::{
    addresses, agent_host,
    api::{self, Api},
    claim_for_cluster,
    config::{self, Config},
    database, gate,
    listeners::{Listeners, bind},
    master_key, raise_file_limit, random_hex,
    store::{self, Store},
    telemetry,
};
use crate::{
    commands::exec::Signals,
    data_dir::{DataDir, URL},
    units,
};
use anyhow::{Result, anyhow, bail, ensure};
use coppice_control_plane::{Fleet, Nodes, Records, Service};
use std::{net::SocketAddr, sync::Arc, time::Duration};

const DEFAULT_LISTEN: &str = "0.0.0.0:7701";
/// For replies that are still streaming once the service has stopped, which itself waits 20 seconds for the others.
const GRACE: Duration = Duration::from_secs(20);

struct Replica {
    service: Arc<Service>,
    api: Listeners,
    others: Listeners,
}

pub async fn run(data: &DataDir, config: Config) -> Result<()> {
    let (mut signals, _claim) = (Signals::catch()?, claim_for_cluster(data).await?);
    let Replica { service, mut api, mut others } = tokio::select! {
        started = start(data, config) => started?,
        _ = signals.next() => return Ok(()),
    };
    let failure = tokio::select! {
        error = api.failed() => Some(error),
        error = others.failed() => Some(error),
        _ = signals.next() => None,
    };
    data.withdraw();
    tracing::info!("stopping once the requests in flight have ended; the sandboxes keep running");
    let stop = async {
        let stopped = service.stop().await;
        if tokio::time::timeout(GRACE, api.all_ended()).await.is_err() {
            tracing::warn!("cutting off the requests that are left");
        }
        stopped
    };
    tokio::select! {
        stopped = stop => failure.map_or(stopped.map_err(Into::into), Err),
        _ = signals.next() => bail!("interrupted"),
    }
}

async fn start(data: &DataDir, config: Config) -> Result<Replica> {
    let database = database::postgres(&config.database)?;
    store::require_s3(&config.store)?;
    let master_key = master_key::shared(config.server.master_key.as_deref())?;
    let store = Store::configure(config.store, data, &master_key)?;
    let (api, oidc) = (Api::listen(&config.server, config.tls).await?, api::oidc(config.oidc)?);
    let for_nodes = bind(config.fleet.listen.as_deref().unwrap_or(DEFAULT_LISTEN)).await?;
    let (mut others, fleet_address) = (Listeners::default(), for_nodes.local_addr()?);
    let telemetry = telemetry::serve(&config.telemetry, &mut others).await?;
    raise_file_limit()?;

    let ports = [&api.addresses[..], &[fleet_address], telemetry.listener.as_slice()].concat();
    let services = [database::addresses(&database)?, store::addresses(&store.settings)?].concat();
    let fleet = fleet(&config.fleet, data, [addresses::from_outside(&ports)?, services.clone()].concat())?;
    let (records, authority) = Records::open(&database, &master_key).await?;
    let own = [ports, telemetry.all(), services].concat();
    let service = Service::start(coppice_control_plane::Config {
        records,
        gate: gate::configure(config.gate, data, &authority, own, Vec::new())?,
        domain: api.domain.clone(),
        domain_has_tls: api.has_tls,
        blobs: data.join("uploads"),
        scratch: data.join("collection"),
        store: store.settings.clone(),
        gc_interval: store.gc_interval,
        audit_retention: config.audit.retention()?,
        oidc,
        nodes: Nodes::Fleet(fleet),
        agent_host: agent_host::start(config.agents, data, &mut others).await?,
    })
    .await?;
    store.remember(data)?;

    others.spawn(coppice_control_plane::serve_fleet(service.clone(), for_nodes));
    let mut listeners = Listeners::default();
    let url = api.serve(&service, &mut listeners);
    data.write(URL, &url)?;
    tracing::info!("ready at {url}, and for nodes at {fleet_address}");
    Ok(Replica { service, api: listeners, others })
}

fn fleet(config: &config::Fleet, data: &DataDir, closed: Vec<SocketAddr>) -> Result<Fleet> {
    const SECOND: Duration = Duration::from_secs(1);
    // Far longer ones would overflow the times that they are added to.
    const MOST: Duration = Duration::from_secs(3650 * 86_400);
    let time = |key: &str, value, default: &str, least: Duration| {
        let time = units::duration(config::text(value).unwrap_or(default));
        let time = time.map_err(|why| anyhow!("fleet.{key}: {why}"))?;
        ensure!(time >= least, "fleet.{key} must be at least {}", humantime::format_duration(least));
        ensure!(time <= MOST, "fleet.{key} must be at most 3650d");
        Ok(time)
    };
    let node_timeout = time("node_timeout", &config.node_timeout, "30s", 3 * SECOND)?;
    Ok(Fleet {
        node_timeout,
        offline_time: time("offline_time", &config.offline_time, "10m", node_timeout)?,
        certificate_lifetime: time("certificate_lifetime", &config.certificate_lifetime, "30d", 10 * SECOND)?,
        spool: data.read_or_create("spool-id", || Ok(random_hex::<16>()))?,
        closed,
    })
}
