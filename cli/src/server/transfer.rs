//! `migrate` and `backup`, which copy an installation between a cluster and a data directory. A backup is laid out
//! as a single machine's data directory, so restoring one is a migration.

use super::{
    agent,
    config::Config,
    database::{self, CATALOG},
    master_key::{self, FINGERPRINT, fingerprint},
    store::{self, LAST_URL, Store},
};
use crate::{data_dir::DataDir, output, units::show_size};
use anyhow::{Context, Result, bail, ensure};
use coppice_control_plane::Records;
use coppice_proto::pager::Settings;
use coppice_store::objects::{self, Objects};
use std::{fs, path::Path, sync::Arc};

/// Marks a data directory whose store a cluster has taken over. Each would collect what the other keeps.
const GIVEN_AWAY: &str = "migrated";

pub fn refuse_if_given_away(data: &DataDir) -> Result<()> {
    match fs::read_to_string(data.join(GIVEN_AWAY)) {
        Ok(url) => bail!(
            "{} has been migrated, and its store, {url}, is a cluster's now; use that cluster, or a new data directory",
            data.path().display()
        ),
        Err(_) => Ok(()),
    }
}

pub async fn migrate(data: &DataDir, config: Config) -> Result<()> {
    let (target, path) = (database::postgres(&config.database)?, data.path().display());
    store::require_s3(&config.store)?;
    let master_key = master_key::shared(config.server.master_key.as_deref())?;
    let settings = Store::configure(config.store, data, &master_key)?.settings;
    let last_url =
        settings.last_url.as_deref().filter(|_| data.join(CATALOG).exists()).with_context(|| {
            format!("{path} is neither a single machine's data directory nor a whole backup; name one")
        })?;
    let _claim =
        data.claim().await?.with_context(|| format!("the server of {path} is running; stop it first"))?;
    ensure!(
        !fs::read_dir(data.join(agent::FOLDER).join("vms")).is_ok_and(|mut vms| vms.next().is_some()),
        "{path} may have sandboxes running; start `coppice up` and stop it with Ctrl-C, which pauses them"
    );
    ensure!(
        fs::read_to_string(data.join(FINGERPRINT)).is_ok_and(|known| known == fingerprint(&master_key)),
        "server.master_key is not the master key that {path} was made with; give the cluster that one"
    );
    Records::check_empty(&target).await?;
    let (records, _) = Records::open(&database::file(data), &master_key).await?;

    let source = Settings { url: source_url(data, last_url), ..settings.clone() };
    let from = open_own(&source).await?;
    let is_shared = parts(&source.url) == parts(&settings.url);
    if is_shared {
        objects::check_unused(&*from).await?;
        // Before the catalog is copied, so that no crash leaves the store with two owners.
        data.write(GIVEN_AWAY, &settings.url)?;
    } else {
        ensure_apart(&source.url, &settings.url)?;
        output::hint(&format!("copying {} to {}", source.url, settings.url));
        let to = objects::open(&settings.url, settings.endpoint.as_deref()).await?;
        output::hint(&format!("copied {}", show_size(objects::copy(&*from, &*to).await?)));
    }
    if let Err(fault) = records.copy_to(&target).await {
        if is_shared && Records::check_empty(&target).await.is_ok() {
            fs::remove_file(data.join(GIVEN_AWAY))?;
        }
        return Err(fault.into());
    }
    output::hint(
        "the catalog is in PostgreSQL, and its keys work there; start `coppice server`, and join nodes",
    );
    Ok(())
}

pub async fn back_up(config: Config, backup: &DataDir, url: Option<String>) -> Result<()> {
    let (source, path) = (database::postgres(&config.database)?, backup.path().display());
    store::require_s3(&config.store)?;
    let master_key = master_key::shared(config.server.master_key.as_deref())?;
    let settings = Store::configure(config.store, backup, &master_key)?.settings;
    let url = match url {
        Some(url) => {
            ensure!(store::names_a_bucket(&url), "--store is s3://BUCKET/PREFIX, not {url:?}");
            ensure_apart(&settings.url, &url).map(|()| url)?
        }
        None => backup.join("store").to_str().context("the backup's path is not UTF-8")?.into(),
    };
    ensure!(
        !fs::read_dir(backup.path())
            .is_ok_and(|files| files.flatten().any(|it| it.file_name() != "lost+found")),
        "{path} is not empty; give each backup a new directory"
    );
    let from = open_own(&settings).await?;
    ensure!(Records::check_empty(&source).await.is_err(), "the database at database.url holds no cluster");
    let (records, _) = Records::open(&source, &master_key).await?;

    let _claim = backup.claim().await?.with_context(|| format!("{path} is in use"))?;
    let (to, mut copied) = (objects::open(&url, settings.endpoint.as_deref()).await?, 0);
    let copy_store = async {
        copied = objects::copy(&*from, &*to).await?;
        Ok(())
    };
    records.back_up(&database::file(backup), copy_store).await?;
    backup.write(FINGERPRINT, &fingerprint(&master_key))?;
    // Last, since `migrate` takes it to mean that the backup is whole.
    backup.write(LAST_URL, &url)?;
    output::hint(&format!(
        "copied the catalog, and {} of the store; a restore also needs the master key, which is not in {path}",
        show_size(copied)
    ));
    Ok(())
}

/// Refuses a store that is empty or another installation's, whose copy would look like a success.
async fn open_own(settings: &Settings) -> Result<Arc<dyn Objects>> {
    let cache = tempfile::tempdir()?;
    let store = coppice_store::Store::connect(settings, cache.path().into()).await?;
    let url = &settings.url;
    store.claim(url, Some(url)).await.map_err(|error| {
        anyhow::Error::from(error).context(format!("{url} does not hold this installation's store"))
    })?;
    Ok(store.objects().clone())
}

/// A directory that has been moved or copied with its store inside still names the old place.
fn source_url(data: &DataDir, last_url: &str) -> String {
    let (inside, last) = (data.join("store"), Path::new(last_url));
    let was_inside =
        last.ends_with("store") && (!last.exists() || last.with_file_name("server.lock").exists());
    if last.is_absolute() && was_inside && inside.exists() {
        inside.to_string_lossy().into()
    } else {
        last_url.into()
    }
}

fn parts(url: &str) -> Vec<&str> {
    url.split('/').filter(|part| !part.is_empty()).collect()
}

fn ensure_apart(from: &str, to: &str) -> Result<()> {
    let overlap = parts(from).into_iter().zip(parts(to)).all(|(from, to)| from == to);
    ensure!(!overlap, "{from} and {to} overlap; give the copy a prefix of its own");
    Ok(())
}
