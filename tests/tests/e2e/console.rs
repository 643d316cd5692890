//! The console in headless Chromium. The cases are in `console/tests`.

use crate::govern::set_token;
use coppice_tests::{Server, Upstream, cached, run};
use std::{net::TcpListener, path::Path, process::Command};

#[test]
fn a_browser_signs_in_and_steers_real_sandboxes() {
    let issuer = format!("http://{}", TcpListener::bind("127.0.0.3:0").unwrap().local_addr().unwrap());
    let oidc = [
        ("ISSUER", &*issuer),
        ("AUDIENCE", "coppice"),
        ("CLIENT_ID", "console"),
        ("CLIENT_SECRET", "s:cret"),
    ];
    let oidc = oidc.map(|(name, value)| (format!("COPPICE_OIDC_{name}"), value));
    let mut server = Server::private();
    let mut up = server.up();
    up.envs(oidc.clone());
    server.start_as(up);
    set_token(&server);
    for name in ["sign-in", "steering", "scale"] {
        let mut node = Command::new(cached("test-tools/root/bin/node"));
        node.arg("--test-reporter=tap")
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../console/tests/{name}.test.js")));
        node.env("COPPICE_URL", format!("http://{}", server.address)).env("COPPICE_API_KEY", &server.key);
        let report = run(node.envs(oidc.clone()).env("HOME", server.folder.path()), b"").ok();
        println!("{report}");
        assert!(report.contains("\nok 1 ") && report.contains("# skipped 0"));
    }
    let arrived = Vec::from_iter(Upstream::shared().received("/inbox/console").into_iter().map(|it| it.1));
    assert_eq!(arrived, ["title=Fix\u{200b}<script>"]);
}
