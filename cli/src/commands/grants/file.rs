//! Grants as TOML files and `--allow` flags.

use crate::{args::Reach, commands::files, output};
use anyhow::{Result, bail, ensure};
use coppice_policy::Grant;
use coppice_proto::api;
use std::path::Path;

fn read(path: &Path) -> Result<Grant> {
    files::read("the grant", path, |text| {
        ensure!(!text.trim().is_empty(), "it is empty; to allow nothing, write `allow = []`");
        let lists = ["[allow]", "[deny]", "[require]", "[history]"];
        if let Some(single) = text.lines().map(str::trim).find(|line| lists.contains(line)) {
            bail!("write `[{single}]`, with two brackets");
        }
        Ok(toml::from_str(&text)?)
    })
}

/// `None` if no flag was given, which is not the same as a grant that allows nothing.
pub fn given(reach: Reach) -> Result<Option<api::Grant>> {
    (reach.grant.is_some() || !reach.allow.is_empty()).then(|| of(reach)).transpose()
}

pub fn of(reach: Reach) -> Result<api::Grant> {
    let mut grant = reach.grant.as_deref().map(read).transpose()?.unwrap_or_default();
    grant.allow.extend(reach.allow);
    Ok(serde_json::from_value(serde_json::to_value(grant)?)?)
}

pub fn as_file(grant: &api::Grant) -> Result<String> {
    let text = output::toml(grant)?;
    // TOML could not add an `[[allow]]` after an `allow = []`.
    let lines = text.split_inclusive('\n').filter(|line| !["allow = []\n", "deny = []\n"].contains(line));
    let text = Some(lines.collect::<String>().trim_start().to_owned()).filter(|text| !text.is_empty());
    Ok(text.unwrap_or_else(|| "# Nothing is allowed.\n".into()))
}
