//! Who may make each of the native calls, and an input for it. REST and gRPC share this list.

use super::{OURS, Role, Role::*, Scene, Stranger, Stranger::*};
use coppice_tests::sha256;
use serde_json::{Value, json};

pub struct Call {
    pub name: &'static str,
    pub least: Role,
    pub stranger: Stranger,
    /// The `{id}` of its route, which is the first field of its message.
    pub subject: String,
    pub fields: Value,
}

pub fn calls(scene: &Scene) -> Vec<Call> {
    let Scene { sandbox, snapshot, build, blob, key, node, .. } = scene;
    let [sandbox, snapshot, build, blob, key, node] =
        [sandbox, snapshot, build, blob, key, node].map(String::as_str);
    let (none, file, command) = (json!({}), json!({ "path": "/tmp" }), json!({ "argv": ["true"] }));
    let empty_object = format!("sha256:{}", sha256(b"{}"));
    let login = json!({
        "hosts": ["api.test"], "client_id": "client", "token_url": "https://api.test/oauth/token",
        "authorize_url": "https://api.test/oauth/authorize", "redirect_uri": "http://127.0.0.1/done",
    });
    let rows: Vec<(&'static str, Role, Stranger, &str, Value)> = vec![
        ("CreateSandbox", Member, Hidden, "", json!({ "snapshot": snapshot })),
        ("ListSandboxes", Viewer, Apart, "", none.clone()),
        ("GetSandbox", Viewer, Hidden, sandbox, none.clone()),
        ("UpdateSandbox", Member, Hidden, sandbox, json!({ "ttl_seconds": 1 })),
        ("DeleteSandbox", Member, Hidden, sandbox, none.clone()),
        ("GetLog", Viewer, Hidden, sandbox, none.clone()),
        ("Pause", Member, Hidden, sandbox, none.clone()),
        ("Resume", Member, Hidden, sandbox, none.clone()),
        ("Fork", Member, Hidden, sandbox, none.clone()),
        ("Rewind", Member, Hidden, sandbox, json!({ "snapshot": snapshot })),
        ("GetTree", Viewer, Hidden, sandbox, none.clone()),
        ("CreateSnapshot", Member, Hidden, sandbox, none.clone()),
        ("ListSnapshots", Viewer, Apart, "", none.clone()),
        ("GetSnapshot", Viewer, Hidden, snapshot, none.clone()),
        ("UpdateSnapshot", Member, Hidden, snapshot, json!({ "ttl_seconds": 1 })),
        ("DeleteSnapshot", Member, Hidden, snapshot, none.clone()),
        ("Diff", Member, Hidden, "", json!({ "from": snapshot, "to": sandbox })),
        ("CreateVolume", Member, Harmless, "", json!({ "name": "theirs", "size_bytes": 64 << 20 })),
        ("ListVolumes", Viewer, Apart, "", none.clone()),
        ("GetVolume", Viewer, Hidden, OURS, none.clone()),
        ("DeleteVolume", Member, Hidden, OURS, none.clone()),
        ("CreateBuild", Member, Hidden, "", json!({ "names": ["theirs"], "layers": [blob] })),
        ("ListBuilds", Viewer, Apart, "", none.clone()),
        ("GetBuild", Viewer, Hidden, build, none.clone()),
        ("ReadBuild", Viewer, Hidden, build, none.clone()),
        ("CancelBuild", Member, Hidden, build, none.clone()),
        ("PutBlob", Member, Harmless, &empty_object, none.clone()),
        ("GetBlob", Member, Hidden, blob, none.clone()),
        ("ListTemplates", Viewer, Apart, "", none.clone()),
        ("GetTemplate", Viewer, Hidden, OURS, none.clone()),
        ("NameTemplate", Member, Hidden, OURS, json!({ "name": "theirs" })),
        ("DeleteTemplate", Member, Hidden, OURS, none.clone()),
        ("PruneSteps", Member, Apart, "", none.clone()),
        ("SetPool", Member, Hidden, OURS, json!({ "size": 1 })),
        ("ListPools", Viewer, Apart, "", none.clone()),
        ("Hint", Member, Hidden, "", json!({ "sandbox": sandbox })),
        ("GetStoreStats", Viewer, Apart, "", none.clone()),
        ("CollectStore", Operator, Hidden, "", none.clone()),
        ("VerifyStore", Admin, Apart, "", none.clone()),
        ("Exec", Member, Hidden, sandbox, command.clone()),
        ("StartProcess", Member, Hidden, sandbox, command),
        ("ListProcesses", Member, Hidden, sandbox, none.clone()),
        ("ReadOutput", Member, Hidden, sandbox, none.clone()),
        ("WriteStdin", Member, Hidden, sandbox, json!({ "close": true })),
        ("SignalProcess", Member, Hidden, sandbox, json!({ "signal": 9 })),
        ("ResizeTerminal", Member, Hidden, sandbox, json!({ "columns": 1, "rows": 1 })),
        ("ReadFile", Member, Hidden, sandbox, file.clone()),
        ("WriteFile", Member, Hidden, sandbox, file.clone()),
        ("ReadArchive", Member, Hidden, sandbox, file.clone()),
        ("WriteArchive", Member, Hidden, sandbox, file),
        ("SetGrant", Member, Hidden, sandbox, json!({ "grant": {} })),
        ("GetGrant", Viewer, Hidden, sandbox, none.clone()),
        ("GetAuthority", Viewer, Apart, "", none.clone()),
        ("RotateAuthority", Operator, Hidden, "", none.clone()),
        ("Expose", Member, Hidden, sandbox, json!({ "port": 8000 })),
        ("Forward", Member, Hidden, sandbox, json!({ "port": 8000 })),
        (
            "SetSecret",
            Member,
            Apart,
            "theirs",
            json!({ "hosts": ["a.test"], "scheme": "bearer", "value": "v" }),
        ),
        ("BeginLogin", Member, Harmless, "theirs", login),
        ("FinishLogin", Member, Harmless, "theirs", json!({ "login": "made-up" })),
        ("ListSecrets", Viewer, Apart, "", none.clone()),
        ("DeleteSecret", Member, Hidden, OURS, none.clone()),
        ("GetTeam", Viewer, Apart, "", none.clone()),
        ("UpdateTeam", Admin, Apart, "", none.clone()),
        ("CreateTeam", Operator, Hidden, "", json!({ "name": "more" })),
        ("ListTeams", Operator, Hidden, "", none.clone()),
        ("SetQuota", Operator, Hidden, "strangers", json!({ "quota": {} })),
        ("DeleteTeam", Operator, Hidden, "strangers", none.clone()),
        ("CreateKey", Admin, Apart, "", json!({ "name": "more" })),
        ("ListKeys", Admin, Apart, "", none.clone()),
        ("RevokeKey", Admin, Hidden, key, none.clone()),
        ("GetUsage", Viewer, Apart, "", json!({ "by": "sandbox" })),
        ("ReadEvents", Viewer, Apart, "", json!({ "after": 0 })),
        ("ListNodes", Operator, Hidden, "", none.clone()),
        ("CreateJoinToken", Operator, Hidden, "", none.clone()),
        ("DrainNode", Operator, Hidden, node, none.clone()),
        ("RemoveNode", Operator, Hidden, node, none.clone()),
        ("ListDecisions", Viewer, Apart, "", none),
    ];
    let calls = rows.into_iter();
    calls
        .map(|(name, least, stranger, subject, fields)| Call {
            name,
            least,
            stranger,
            subject: subject.into(),
            fields,
        })
        .collect()
}
