//! The download cache.

use super::small;
use crate::{ask, govern::team};
use coppice_tests::{Server, Upstream, pattern, sha256};
use serde_json::json;
use std::fs;

const FILE: &str = "/pool/main/t/tool/tool_1.0_amd64.deb";

#[test]
fn a_package_is_fetched_once_for_a_team_and_only_given_to_those_who_may_fetch_it() {
    let (ours, theirs) = (team("downloads-ours"), team("downloads-theirs"));
    let request = small(json!({ "download_cache": true, "grant": { "allow": [{ "host": "api.test" }] } }));
    let ([first, second], stranger) =
        ([(); 2].map(|()| ours.create(request.clone())), theirs.create(request));
    let (fetched, url) =
        (|path| Upstream::shared().count(&format!("GET {path}")), format!("https://api.test{FILE}"));
    let (script, whole) =
        (format!("curl -sSf {url} | sha256sum"), format!("{}  -", sha256(&pattern(5 << 20))));
    for (sandbox, count) in [(&first, 1), (&second, 1), (&stranger, 2)] {
        assert_eq!((sandbox.sh(&script), fetched(FILE)), (whole.clone(), count));
    }
    super::collect();
    assert_eq!(ask(&second, &format!("--http1.1 -o /dev/null -w '%header{{coppice-cache}}' {url}")), "hit");
    assert_eq!(second.decisions().iter().filter(|it| it.contains(FILE)).count(), 2);

    second
        .call(
            "PUT /grant",
            json!({ "grant": { "allow": [{ "host": "api.test", "paths": ["/simple/**"] }] } }),
        )
        .ok();
    assert_eq!(ask(&second, &url), "request_not_granted");
    for sandbox in [&first, &second] {
        assert_eq!(ask(sandbox, "https://api.test/simple/cached-tool/"), "hello");
    }
    assert_eq!(fetched("/simple/cached-tool/"), 2);

    let folder = Server::shared().data.join("store/parcels").join(ours.get("/team")["id"].as_str().unwrap());
    let mut parts = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    fs::write(parts.find(|it| it.extension().is_some_and(|it| it == "1")).unwrap(), "damaged").unwrap();
    assert!(ask(&first, &format!("-o /dev/null {url}")).starts_with("exit"));
    assert_eq!((first.sh(&script), fetched(FILE)), (whole, 3));
    first.sh(&format!("curl -sSfo /dev/null -H 'Private-Token: own' {url}"));
    assert_eq!(fetched(FILE), 4);
}
