//! A manifest as a TOML file.

use crate::{
    client::{Answer, Client},
    commands::{build, grants, tools::check_fits_json},
    files,
};
use anyhow::{Context, Result, anyhow};
use coppice_images::Part;
use coppice_policy::Grant;
use coppice_proto::api::{Agent, DeployAgentRequest, Manifest};
use serde::Deserialize;
use std::{fs::File, path::Path};
use toml::{
    Spanned, Table,
    de::{DeTable, DeValue, Deserializer},
};

/// Its grant is read as a grant file is.
#[derive(Deserialize)]
struct Granted {
    grant: Option<Grant>,
}

fn parse(text: &str) -> Result<Manifest> {
    grants::check_brackets(text, "grant.", &["triggers"])?;
    let (Granted { grant }, mut table) = (toml::from_str(text)?, DeTable::parse(text)?);
    if let Some(connections) = toml::from_str::<Table>(text)?.get("connections") {
        check_fits_json("connections", connections)?;
    }
    table.get_mut().remove("grant");
    if let Some(DeValue::Array(triggers)) = table.get_mut().get_mut("triggers").map(Spanned::get_mut) {
        for trigger in triggers.iter_mut() {
            if let DeValue::Table(trigger) = trigger.get_mut()
                && let Some(at) = trigger.get_mut("at").map(Spanned::get_mut)
                && let DeValue::Datetime(time) = at
            {
                *at = DeValue::String(time.to_string().into());
            }
        }
    }
    let manifest = Manifest::deserialize(Deserializer::from(table)).map_err(|mut error| {
        error.set_input(Some(text));
        let is_bare = error.message().contains("integer") && error.message().ends_with("expected a string");
        anyhow!(
            "{error}{}",
            if is_bare { r#"write it in quotes, with any unit, such as "90s" or "128MiB""# } else { "" }
        )
    })?;
    Ok(Manifest { grant: serde_json::from_value(serde_json::to_value(grant)?)?, ..manifest })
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
            ("[grant.allow]\ntool = 'a.b'", "two brackets"),
            ("\u{feff}goal = 'a'\r\n[[triggers]]\r\n[[triggers]]\r\ncorn = 'a'", "line 4"),
            ("[limits]\ntime = 10", "90s"),
            ("model = 'a'", "a table"),
        ] {
            assert!(super::parse(text).unwrap_err().to_string().contains(saying), "{text}");
        }
    }
}
