//! Debian's `docker-registry`, three times over one storage folder: open, behind a password, and behind tokens.

use crate::{Child, Upstream, run, until};
use std::{
    fs,
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::Command,
    sync::LazyLock,
};
use tempfile::TempDir;

/// `sesame`, under bcrypt.
const PASSWORDS: &str = "ann:$2y$05$abcdefghijklmnopqrstuuKcS.CYWVYVaLiiCKrrc0A5s3mGesJ9O\n";

/// Makes the registries' certificate, which also signs a token for the repository `private`.
const KEYS: &str = r#"
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=registry -keyout key.pem -out cert.pem -days 2 \
        -addext subjectAltName=DNS:basic.test,DNS:token.test -addext basicConstraints=CA:FALSE
    encode() { basenc --base64url --wrap 0 | tr -d =; }
    head=$(printf '{"alg":"RS256","x5c":["%s"]}' "$(grep -v ^- cert.pem | tr -d '\n')" | encode)
    access='[{"type":"repository","name":"private","actions":["pull"]}]'
    claims=$(printf '{"iss":"us","aud":"token.test","exp":4000000000,"access":%s}' "$access" | encode)
    printf '{"token":"%s"}' "$head.$claims.$(printf %s "$head.$claims" | openssl dgst -sha256 -sign key.pem | encode)" > token"#;

/// Each address is a host and a port.
pub struct Registry {
    /// On loopback, with no TLS.
    pub open: String,
    /// It takes `ann` with `sesame`.
    pub basic: String,
    /// It takes the upstream's token server, and redirects downloads to the upstream.
    pub token: String,
    folder: TempDir,
    _processes: Vec<Child>,
}

impl Registry {
    pub fn shared() -> &'static Registry {
        static SHARED: LazyLock<Registry> = LazyLock::new(Registry::start);
        &SHARED
    }

    fn start() -> Registry {
        let folder = tempfile::tempdir().unwrap();
        run(Command::new("bash").args(["-ec", KEYS]).current_dir(&folder), b"").ok();
        fs::write(folder.path().join("passwords"), PASSWORDS).unwrap();
        Upstream::shared().serve_registry(folder.path());
        let tls = ", tls: {certificate: cert.pem, key: key.pem}";
        let tokens = "auth: {token: {realm: 'https://api.test/token', service: token.test, issuer: us, rootcertbundle: cert.pem}}
middleware: {storage: [{name: redirect, options: {baseurl: 'https://other.test'}}]}";
        let mut processes = Vec::new();
        let kinds = [
            ("127.0.0.1", "", ""),
            ("basic.test", tls, "auth: {htpasswd: {realm: us, path: passwords}}"),
            ("token.test", tls, tokens),
        ];
        let [open, basic, token] = kinds.map(|(host, tls, more)| {
            let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
            let config = format!("version: 0.1\nstorage: {{filesystem: {{rootdirectory: .}}}}\nhttp: {{addr: '{address}'{tls}}}\n{more}\n");
            fs::write(folder.path().join(host), config).unwrap();
            let mut serve = Command::new("sh");
            serve.args(["-c", "exec docker-registry serve $0 > $0.log 2>&1", host]).current_dir(&folder);
            processes.push(Child::spawn(&mut serve));
            until("the registry", || TcpStream::connect(address).is_ok());
            format!("{host}:{}", address.port())
        });
        Registry { open, basic, token, folder, _processes: processes }
    }

    pub fn certificate(&self) -> String {
        fs::read_to_string(self.folder.path().join("cert.pem")).unwrap()
    }

    /// The file that holds a blob.
    pub fn stored(&self, digest: &str) -> PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        self.folder.path().join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }
}
