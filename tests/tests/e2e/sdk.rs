//! The Python SDK, its adapters and `coppice mcp`. Each case runs a file of `sdk/python/tests` for a team of its own.

use crate::{govern::team, images::Workshop};
use coppice_tests::{cached, coppice, run, until};
use serde_json::json;
use std::{path::Path, process::Command};

#[track_caller]
fn pytest(name: &str, variables: &[(&str, &Path)]) {
    let team = team(&format!("sdk-{}", name.replace('_', "-")));
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../sdk/python/tests/test_{name}.py"));
    let mut pytest = Command::new(cached("test-sdk/env/bin/pytest"));
    pytest.args(["-q", "-p", "no:cacheprovider", "--tb=short"]).arg(file).current_dir(&team.folder);
    pytest.env("COPPICE_URL", format!("http://{}", team.address)).env("COPPICE_API_KEY", &team.key);
    pytest.env("COPPICE", coppice().get_program()).env("HOME", team.folder.path());
    pytest.env("HARBOR_TELEMETRY", "0").env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
    let summary = run(pytest.envs(variables.iter().copied()), b"").ok();
    assert!(summary.contains(" passed") && !summary.contains("skipped"), "{summary}");
    until("its sandboxes to go", || team.get("/sandboxes")["sandboxes"] == json!([]));
}

#[test]
fn the_client() {
    pytest("client", &[]);
}

#[test]
fn tasks_steps_and_replays() {
    pytest("farm", &[]);
}

#[test]
fn calls_and_streams_outlast_broken_connections() {
    pytest("retries", &[]);
}

#[test]
fn an_agent_forks_and_rewinds_over_mcp() {
    pytest("mcp", &[]);
}

#[test]
fn inspect_as_a_harness() {
    pytest("inspect", &[]);
}

#[test]
fn harbor_as_a_harness() {
    pytest("harbor", &[]);
}

#[test]
fn mini_swe_agent_as_a_harness() {
    pytest("mini_swe_agent", &[]);
}

#[test]
fn harbor_under_compose() {
    let shop = Workshop::new();
    let root =
        shop.sh("mkdir root; cd root; bash_alone; mkdir tmp; tar -cf ../root.tar .; realpath ../root.tar");
    pytest("harbor_compose", &[("ROOT_TAR", Path::new(&root))]);
}
