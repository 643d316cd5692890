//! Reaching a sandbox's ports from outside.

use crate::sandbox;
use coppice_tests::{Child, Sandbox, pattern, run, until};
use serde_json::{Value, json};
use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    process::Command,
};

/// On 8000 it shows each request, or starts an event stream. On 9000 it echoes once its input has ended.
const APPLICATION: &str = "import http.server, json, socketserver, threading
class Show(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get('content-length', 0))).decode()
        self.send_response(200); self.send_header('Set-Cookie', 'app=1'); self.end_headers()
        if self.path == '/events':
            self.wfile.write(b'data: first\\n\\n'); self.rfile.read(1); print('the client left', flush=True)
        else:
            self.wfile.write(json.dumps({'path': self.path, 'body': body, **{k.lower(): v for k, v in self.headers.items()}}).encode())
    do_POST = do_GET
class Echo(socketserver.StreamRequestHandler):
    def handle(self): self.wfile.write(self.rfile.read())
threading.Thread(target=socketserver.ThreadingTCPServer(('127.0.0.1', 9000), Echo).serve_forever).start()
server = socketserver.ThreadingTCPServer(('127.0.0.1', 8000), Show)
print('listening', flush=True)
server.serve_forever()";

fn serving() -> (Sandbox<'static>, coppice_tests::Events) {
    let sandbox = sandbox();
    sandbox.put("application.py", APPLICATION);
    let mut output = sandbox.output(&sandbox.start("user", "python application.py 2> /dev/null"), 0);
    output.wait_for("listening");
    (sandbox, output)
}

fn curl(sandbox: &Sandbox<'_>, arguments: &[&str]) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-sSN", "--connect-to", &format!("::{}", sandbox.server.address)]).args(arguments);
    curl
}

#[test]
fn a_port_is_reached_by_name_or_header_and_is_private_until_it_is_made_public() {
    let (sandbox, mut output) = serving();
    let (server, id) = (sandbox.server, sandbox.id.as_str());
    let get = |arguments: &[&str]| -> Value {
        serde_json::from_str(&run(&mut curl(&sandbox, arguments), b"").ok()).unwrap()
    };
    let code = |arguments: &[&str]| get(arguments)["error"]["code"].as_str().unwrap_or("ok").to_owned();
    let url = server.cli(&["expose", id, "8000"]).ok();
    let (bare, token) = url.split_once("?coppice_token=").unwrap();
    let (key, api) =
        (format!("Coppice-Key: {}", server.key), format!("http://{}/api/v1/sandboxes", server.address));
    let by_header = ["-H", &format!("Coppice-Sandbox: {id}"), "-H", "Coppice-Port: 8000", &api];

    for way in [&[&format!("{bare}api/v1/sandboxes")[..]][..], &by_header] {
        assert_eq!(code(way), "unauthenticated");
        let own = ["-H", &key, "-H", "Authorization: Basic own", "-b", "a=1; b=2", "-d", "sent"];
        let seen = get(&[way, &own].concat());
        assert_eq!(
            ["path", "authorization", "cookie", "body"].map(|it| seen[it].clone()),
            ["/api/v1/sandboxes", "Basic own", "a=1; b=2", "sent"]
        );
        assert!(!seen.to_string().contains("coppice") && !seen.to_string().contains(&server.key), "{seen}");
    }
    assert_eq!(
        code(&[&by_header[..], &["-H", &key, "-H", "Sec-Fetch-Dest: document"]].concat()),
        "permission_denied"
    );
    assert_eq!(get(&["--http2-prior-knowledge", &format!("{url}&x=1")])["path"], "/?x=1");

    // A browser trades the token for a cookie, which the application never sees and other sites cannot use.
    let jar = tempfile::NamedTempFile::new().unwrap();
    let seen = get(&["-L", "-c", jar.path().to_str().unwrap(), "-H", "Accept: text/html", &url]);
    assert!(seen["path"] == "/" && seen["cookie"].is_null(), "{seen}");
    let cookie = format!("a=1; coppice_token={token}");
    assert_eq!(
        get(&["-b", &cookie, "-H", &format!("Origin: {}", bare.trim_end_matches('/')), bare])["cookie"],
        "a=1"
    );
    assert_eq!(
        code(&["-b", &cookie, "-H", "Origin: http://8000-another.localhost", bare]),
        "unauthenticated"
    );
    for (site, expected) in [("same-origin", "ok"), ("same-site", "unauthenticated")] {
        let (site, cookies) = (format!("Sec-Fetch-Site: {site}"), format!("coppice_token=1.00; {cookie}"));
        assert_eq!(code(&["-b", &cookies, "-H", "Origin: null", "-H", &site, bare]), expected);
    }
    assert_eq!(code(&[&url.replace("//8000-", "//9000-")]), "unauthenticated");
    assert_eq!(code(&[&url.replace("token=", "token=9")]), "unauthenticated");
    assert_eq!(code(&["-H", &key, &bare.replace("//8000-", "//8001-")]), "port_closed");
    let brief = server.cli(&["expose", id, "8000", "--ttl", "1s"]).ok();
    until("the token to end", || code(&[&brief]) == "unauthenticated");

    assert_eq!(server.cli(&["expose", id, "8000", "--public"]).ok(), bare);
    assert_eq!((code(&[bare]), &sandbox.inspect()["public_ports"]), ("ok".into(), &json!([8000])));
    let fork = sandbox.fork(1).remove(0);
    assert_eq!(code(&[&bare.replace(id, &fork.id)]), "unauthenticated");
    let mut reader = Child::spawn(&mut curl(&sandbox, &[&format!("{bare}events")]));
    assert_eq!(reader.line(), "data: first");
    drop(reader);
    output.wait_for("the client left");
    server.cli(&["expose", id, "8000", "--private"]).ok();
    assert_eq!(code(&[bare]), "unauthenticated");
}

#[test]
fn forward_carries_raw_tcp_and_its_half_close_across_a_snapshot() {
    let (sandbox, _) = serving();
    let mut forward = Child::spawn(&mut sandbox.server.command(&["forward", &sandbox.id, "0:9000"]));
    let (mut stream, content, mut echoed) =
        (TcpStream::connect(forward.line()).unwrap(), pattern(2 << 20), Vec::new());
    stream.write_all(&content[..1 << 20]).unwrap();
    sandbox.snapshot();
    stream.write_all(&content[1 << 20..]).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_end(&mut echoed).unwrap();
    assert!(echoed == content, "{} bytes came back", echoed.len());
    sandbox.server.cli(&["forward", "nonesuch", "0:9000"]).fails(1, "no sandbox");
    sandbox.server.cli(&["forward", &sandbox.id, "9000:"]).fails(2, "LOCAL:PORT");
}
