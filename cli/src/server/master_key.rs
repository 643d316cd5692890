//! The master key, from a file, a systemd credential or the system keychain.

use super::random_hex;
use crate::data_dir::DataDir;
use anyhow::{Context, Result, bail, ensure};
use std::{
    env, fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

const OWN_FILE: &str = "master-key";
/// Holds the key's fingerprint, so that a wrong or missing key stops the server before it seals anything.
pub const FINGERPRINT: &str = "master-key-id";
const KEYCHAIN: &str = "keychain";
const SYSTEMD: &str = "systemd:";
/// Of the keychain's entry. Its value is the fingerprint.
const ATTRIBUTE: &str = "coppice-master-key";

/// Whether the value of `server.master_key` is something other than a path.
pub fn names_a_service(source: &str) -> bool {
    source == KEYCHAIN || source.starts_with(SYSTEMD)
}

pub fn load(source: Option<&str>, data: &DataDir) -> Result<[u8; 32]> {
    let (own_file, known) = (data.join(OWN_FILE), fs::read_to_string(data.join(FINGERPRINT)).ok());
    let key = match source {
        None if known.is_some() && !own_file.exists() => {
            bail!(
                "{} is missing; restore it from a backup, or set server.master_key to where it is",
                own_file.display()
            )
        }
        None => parse(&data.read_or_create(OWN_FILE, || Ok(random_hex::<32>()))?),
        Some(KEYCHAIN) => from_keychain(known.as_deref(), &own_file),
        Some(source) => from_file(source),
    };
    let place = source.map_or_else(|| own_file.display().to_string(), String::from);
    let key = key.with_context(|| format!("the master key in {place}"))?;
    ensure!(
        data.read_or_create(FINGERPRINT, || Ok(fingerprint(&key)))? == fingerprint(&key),
        "the master key in {place} is not the one that this data directory was made with"
    );
    if source.is_some_and(|source| Path::new(source) != own_file) && own_file.exists() {
        tracing::warn!("the master key is in {place} now; back up {} and delete it", own_file.display());
    }
    Ok(key)
}

/// A cluster's key. It is never made here, since every replica must have the same one.
pub fn shared(source: Option<&str>) -> Result<[u8; 32]> {
    let source = source.filter(|source| *source != KEYCHAIN).context(
        "a cluster needs server.master_key: a file or systemd credential that is the same on every replica. \
         `openssl rand -hex 32` makes one",
    )?;
    from_file(source).with_context(|| format!("the master key in {source}"))
}

fn from_file(source: &str) -> Result<[u8; 32]> {
    match source.strip_prefix(SYSTEMD) {
        Some(name) => env::var_os("CREDENTIALS_DIRECTORY")
            .context("systemd has passed no credentials; give the unit LoadCredentialEncrypted=")
            .and_then(|folder| read(&Path::new(&folder).join(name))),
        None => read(source.as_ref()),
    }
}

pub fn fingerprint(key: &[u8; 32]) -> String {
    hex::encode(&blake3::derive_key("coppice master key fingerprint", key)[..16])
}

fn parse(text: &str) -> Result<[u8; 32]> {
    let mut key = [0; 32];
    let parsed = hex::decode_to_slice(text.trim_start_matches('\u{feff}').trim(), &mut key);
    parsed.ok().context("it must be 64 hex digits, as `openssl rand -hex 32` prints").map(|()| key)
}

fn read(path: &Path) -> Result<[u8; 32]> {
    parse(&crate::files::text(path, 1)?)
}

/// The first time, the keychain gets the data directory's own key, or a new one.
fn from_keychain(known: Option<&str>, own_file: &Path) -> Result<[u8; 32]> {
    let missing = match known.map(|id| secret_tool(&["lookup", ATTRIBUTE, id], "")) {
        Some(Ok(text)) => return parse(&text),
        missing => missing.and_then(Result::err),
    };
    let key = match missing {
        _ if own_file.exists() => read(own_file)?,
        Some(error) => return Err(error),
        None => parse(&random_hex::<32>())?,
    };
    secret_tool(&["store", "--label=Coppice master key", ATTRIBUTE, &fingerprint(&key)], &hex::encode(key))?;
    Ok(key)
}

fn secret_tool(arguments: &[&str], input: &str) -> Result<String> {
    let mut tool = Command::new("secret-tool");
    tool.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut tool = tool.spawn().context("cannot run secret-tool; install libsecret-tools")?;
    // If it has exited, its own message says why.
    let _ = tool.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = tool.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the keychain is locked, or does not have it. {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
