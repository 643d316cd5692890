//! Makes the guest's programs trust the gate's authority, in place of any earlier one.

use coppice_guest_init::TRUST_BUNDLE as BUNDLE;
use std::{fs, io, os::unix::fs::symlink, path::Path};

const OTHER_BUNDLES: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
/// `update-ca-certificates` rebuilds the bundle from the first, and `update-ca-trust` from the second.
const SOURCES: [&str; 2] = ["/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors"];
const NAME: &str = "coppice-gate.crt";

/// For runtimes that carry their own roots.
pub fn variables<'a>() -> impl Iterator<Item = (&'a str, &'a str)> {
    "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO PIP_CERT AWS_CA_BUNDLE \
     npm_config_cafile NPM_CONFIG_CAFILE CARGO_HTTP_CAINFO DENO_CERT CONDA_SSL_VERIFY BUNDLE_SSL_CA_CERT \
     GRPC_DEFAULT_SSL_ROOTS_FILE_PATH CODEX_CA_CERTIFICATE HTTPLIB2_CA_CERTS"
        .split(' ')
        .map(|name| (name, BUNDLE))
}

/// An image that has no roots of its own gets `public_roots`, since the variables hide those that programs carry.
pub fn install(authority: &str, public_roots: &[u8]) -> io::Result<()> {
    let own = Path::new(SOURCES[0]).join(NAME);
    let old = fs::read_to_string(&own).unwrap_or_default();
    fs::create_dir_all("/etc/ssl/certs")?;
    let mut bundles: Vec<_> = [BUNDLE].iter().chain(&OTHER_BUNDLES).flat_map(fs::canonicalize).collect();
    match bundles.first() {
        None => {
            fs::write(BUNDLE, public_roots)?;
            bundles.push(BUNDLE.into())
        }
        Some(other) if !Path::new(BUNDLE).exists() => symlink(other, BUNDLE)?,
        Some(_) => {}
    }
    for bundle in bundles {
        let roots = String::from_utf8_lossy(&fs::read(&bundle).unwrap_or_default()).into_owned();
        if !roots.contains(authority) {
            let kept = if old.is_empty() { roots } else { roots.replace(&old, "") };
            // A program may be reading it.
            fs::write(bundle.with_extension("new"), format!("{}\n{authority}", kept.trim_end()))?;
            fs::rename(bundle.with_extension("new"), bundle)?;
        }
    }
    if Path::new(SOURCES[1]).is_dir() {
        fs::write(Path::new(SOURCES[1]).join(NAME), authority)?;
    }
    fs::create_dir_all(SOURCES[0])?;
    fs::write(own, authority)
}
