//! A manifest as a TOML file.

use crate::{
    client::{Answer, Client},
    commands::{build, files, tools::check_fits_json},
};
use anyhow::{Context, Result, ensure};
use coppice_images::Part;
use coppice_policy::Grant;
use coppice_proto::api::{Agent, DeployAgentRequest, Manifest};
use serde::Deserialize;
use std::{fs::File, path::Path};
use toml::{Table, Value};

/// Its grant is read as a grant file is.
#[derive(Deserialize)]
struct Granted {
    grant: Option<Grant>,
}

fn parse(text: &str) -> Result<Manifest> {
    let (Granted { grant }, mut table): (_, Table) = (toml::from_str(text)?, toml::from_str(text)?);
    table.remove("grant");
    for trigger in table.get_mut("triggers").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(at) = trigger.get_mut("at").filter(|it| it.is_datetime()) {
            *at = at.to_string().into();
        }
    }
    ensure!(!table.get("triggers").is_some_and(Value::is_table), "write `[[triggers]]`, with two brackets");
    table.iter().try_for_each(|(name, value)| check_fits_json(name, value))?;
    Ok(Manifest { grant: serde_json::from_value(serde_json::to_value(grant)?)?, ..table.try_into()? })
}

pub async fn deploy(client: &mut Client, path: &Path, name: Option<String>) -> Result<Agent> {
    let mut manifest = files::read("the manifest", path, |text| parse(&text))?;
    if let Some(component) = manifest.component.as_mut().filter(|it| !it.starts_with("sha256:")) {
        let file = path.with_file_name("").join(&*component);
        let read = File::open(&file).and_then(Part::whole).and_then(|part| Ok((part.digest()?, part)));
        *component =
            build::upload(client, read.with_context(|| format!("the component {}", file.display()))?).await?;
    }
    for image in manifest.connections.values().map(|it| it.image.as_ref()) {
        build::pull_if_missing(client, image).await?;
    }
    let name = name.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into());
    let deployed = client.deploy_agent(DeployAgentRequest { name, manifest: Some(manifest) }).await.answer();
    deployed.with_context(|| format!("cannot deploy {}", path.display()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_manifest_takes_tomls_own_times_and_names_a_misspelt_key() {
        let manifest = super::parse(
            "goal = 'a'\n[[triggers]]\nname = 'b'\nat = 2030-01-31T12:00:00Z\n[[grant.allow]]\ntool = 'c.d'",
        )
        .unwrap();
        assert_eq!(manifest.triggers[0].at.as_deref(), Some("2030-01-31T12:00:00Z"));
        assert_eq!(manifest.grant.unwrap().allow[0].tool.as_deref(), Some("c.d"));
        for (text, saying) in [
            ("[model]\nnaem = 'a'", "naem"),
            ("[triggers]\nname = 'a'", "two brackets"),
            ("[[grant.alow]]", "alow"),
        ] {
            assert!(super::parse(text).unwrap_err().to_string().contains(saying), "{text}");
        }
    }
}
