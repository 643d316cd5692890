//! The JSON of an image: its index, manifest and configuration. Docker's forms have the same fields.

use crate::{Digest, Error, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::collections::BTreeMap;

pub const MAX_DOCUMENT: usize = 4 << 20;
pub const MAX_LAYERS: usize = 256;
/// How many indexes may lead to a manifest.
pub const MAX_NESTING: usize = 4;
pub const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

#[derive(Clone, Debug, Deserialize)]
pub struct Descriptor {
    #[serde(default, rename = "mediaType")]
    media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub(crate) annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn fits(&self) -> bool {
        matches!((&*self.os, &*self.architecture), ("linux" | "", "amd64" | "x86_64" | ""))
    }

    fn name(&self) -> String {
        format!("{:.20}/{:.20}", self.os, self.architecture)
    }
}

#[derive(Deserialize)]
pub(crate) struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub enum Manifest {
    /// The one for this platform.
    Index(Descriptor),
    Image {
        config: Descriptor,
        layers: Vec<Descriptor>,
    },
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    if json.len() > MAX_DOCUMENT {
        return Err(Error::Image(format!("{what} is over the limit of {} MiB", MAX_DOCUMENT >> 20)));
    }
    serde_json::from_slice(json)
        .map_err(|error| Error::Image(format!("{what} is malformed: {:.200}", error.to_string())))
}

fn wrong_platform(names: &[String]) -> Error {
    Error::Image(format!("it is for {:.200}, and sandboxes run linux/amd64", names.join(", ")))
}

pub(crate) fn choose(manifests: Vec<Descriptor>) -> Result<Descriptor> {
    let names: Vec<_> = manifests
        .iter()
        .flat_map(|it| &it.platform)
        .filter(|it| it.os != "unknown")
        .map(Platform::name)
        .collect();
    let fitting = manifests.into_iter().filter(|it| it.platform.as_ref().is_none_or(Platform::fits));
    // The plainest variant runs on every CPU.
    let chosen =
        fitting.min_by_key(|it| it.platform.as_ref().map_or((true, None), |it| (false, it.variant.clone())));
    chosen.ok_or_else(|| {
        if names.is_empty() { Error::Image("its index is empty".into()) } else { wrong_platform(&names) }
    })
}

impl Manifest {
    pub fn parse(json: &[u8]) -> Result<Manifest> {
        match parse("its manifest", json)? {
            Document { manifests: Some(manifests), .. } => choose(manifests).map(Manifest::Index),
            Document { config: Some(config), layers, .. } => {
                let layers = layers.unwrap_or_default();
                let is_layer = |kind: &str| {
                    kind.contains("tar") && !kind.contains("encrypted") && !kind.contains("helm")
                };
                match layers.iter().find(|it| !it.media_type.is_empty() && !is_layer(&it.media_type)) {
                    Some(other) => Err(Error::Image(format!(
                        "it holds a {:.100}, which is not a layer",
                        other.media_type
                    ))),
                    None => Ok(Manifest::Image { config, layers }),
                }
            }
            _ => Err(Error::Image(
                "its manifest is in Docker's first schema or no known one; push it again".into(),
            )),
        }
    }
}

/// What an image says about running commands. Templates store it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub workdir: String,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub shell: Vec<String>,
    /// It has `ONBUILD` instructions.
    pub has_triggers: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Runtime {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Root {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Deserialize)]
struct Image {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Runtime>,
    rootfs: Root,
}

impl Config {
    /// Also returns the digest of each layer once it is decompressed.
    pub fn parse(json: &[u8], layers: usize) -> Result<(Config, Vec<Digest>)> {
        let Image { platform, config, rootfs } = parse("its configuration", json)?;
        let (runtime, diff_ids) = (config.unwrap_or_default(), rootfs.diff_ids.unwrap_or_default());
        if !platform.fits() {
            return Err(wrong_platform(&[platform.name()]));
        }
        if diff_ids.len() != layers || layers > MAX_LAYERS {
            return Err(Error::Image(format!(
                "it has {layers} layers and its configuration lists {}; they must agree, and be at most {MAX_LAYERS}",
                diff_ids.len()
            )));
        }
        let pairs = runtime
            .env
            .iter()
            .flatten()
            .filter_map(|pair| pair.split_once('='))
            .filter(|it| !it.0.is_empty());
        let config = Config {
            env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            user: runtime.user.unwrap_or_default(),
            workdir: crate::absolute("/", &runtime.working_dir.unwrap_or_default()),
            entrypoint: runtime.entrypoint.unwrap_or_default(),
            cmd: runtime.cmd.unwrap_or_default(),
            shell: runtime.shell.unwrap_or_default(),
            has_triggers: runtime.on_build.is_some_and(|it| !it.is_empty()),
        };
        Ok((config, diff_ids))
    }

    pub fn user(&self) -> &str {
        if self.user.is_empty() { "root" } else { &self.user }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn chosen(platforms: &[&str]) -> std::result::Result<u64, String> {
        let entry = |(size, platform): (u64, &&str)| {
            let parts: Vec<_> = platform.split('/').collect();
            let platform = json!({ "os": parts[0], "architecture": parts[1], "variant": parts.get(2) });
            json!({ "digest": Digest::of(b"").to_string(), "size": size, "platform": platform })
        };
        let index = json!({ "manifests": (0..).zip(platforms).map(entry).collect::<Vec<_>>() });
        match Manifest::parse(index.to_string().as_bytes()).map_err(|error| error.to_string())? {
            Manifest::Index(chosen) => Ok(chosen.size),
            Manifest::Image { .. } => panic!("an index was taken for an image"),
        }
    }

    #[test]
    fn an_index_gives_the_plainest_amd64_image_or_names_what_it_has() {
        assert_eq!(chosen(&["unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64"]), Ok(3));
        let refusal = chosen(&["linux/arm64/v8", "unknown/unknown"]).unwrap_err();
        assert_eq!(refusal, "it is for linux/arm64, and sandboxes run linux/amd64");
    }

    #[test]
    fn a_configuration_may_have_nulls_anywhere() {
        let json = br#"{"config":{"Env":["A=b=c","bare"],"Cmd":null,"WorkingDir":"app"},"rootfs":{"diff_ids":null}}"#;
        let (config, _) = Config::parse(json, 0).unwrap();
        assert_eq!(
            (config.env.len(), &*config.env["A"], &*config.workdir, config.user()),
            (1, "b=c", "/app", "root")
        );
        assert!(Config::parse(json, 1).is_err());
    }
}
