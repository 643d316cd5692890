//! Grants as TOML files and `--allow` flags.

use crate::{args::Reach, files, output};
use anyhow::{Result, bail, ensure};
use coppice_policy::Grant;
use coppice_proto::api;
use std::path::Path;

/// For the lists of a grant whose keys have that prefix, and for any `more`.
pub fn check_brackets(text: &str, prefix: &str, more: &[&str]) -> Result<()> {
    let is_list = |name: &str| {
        more.contains(&name)
            || name
                .strip_prefix(prefix)
                .is_some_and(|it| ["allow", "deny", "require", "history"].contains(&it))
    };
    let headers = text
        .lines()
        .zip(1..)
        .filter_map(|(line, number)| Some((line.trim().strip_prefix('[')?.strip_suffix(']')?, number)));
    match headers.into_iter().find(|it| is_list(it.0)) {
        Some((name, number)) => bail!("line {number}: write `[[{name}]]`, with two brackets"),
        None => Ok(()),
    }
}

fn read(path: &Path) -> Result<Grant> {
    files::read("the grant", path, |text| {
        ensure!(!text.trim().is_empty(), "it is empty; to allow nothing, write `allow = []`");
        check_brackets(&text, "", &[])?;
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
