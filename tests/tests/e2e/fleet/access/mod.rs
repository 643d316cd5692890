//! Every route and RPC is called with no key, with another team's, and with each role that is too low. The
//! lists are read from the server or its source, so a new route fails these cases until it is entered here.

mod e2b;
mod grpc;
mod native;
mod rest;

use super::text;
use coppice_tests::{
    Reply, Server, TOKEN,
    components::{reporting, upload},
    sha256, until,
};
use serde_json::{Value, json};
use std::sync::LazyLock;

/// The least that a caller must be. An operator is an admin of the team `default`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Role {
    Agent,
    Viewer,
    Approver,
    Member,
    Admin,
    Operator,
    /// An approver or an admin, and no member.
    Reviewer,
    /// An agent, or at least a member.
    Caller,
}

impl Role {
    fn admits(self, role: Role) -> bool {
        match self {
            Role::Reviewer => role == Role::Approver || role >= Role::Admin,
            Role::Caller => role == Role::Agent || role >= Role::Member,
            least => role >= least,
        }
    }
}

/// What a call gives an admin of another team, unless it is for operators.
#[derive(Clone, Copy, PartialEq)]
enum Stranger {
    /// It names something of ours, which is not found.
    Hidden,
    /// It succeeds within that team, and shows nothing of ours.
    Apart,
    /// It may also be refused, as its input is not worth making right.
    Harmless,
    /// As `Apart`, for a team that makes no other calls. The strangers' own log has the names that they have tried.
    Unaware,
}

#[derive(Debug)]
struct Outcome {
    status: u16,
    body: String,
}

impl From<Reply> for Outcome {
    fn from(reply: Reply) -> Outcome {
        Outcome { status: reply.status, body: String::from_utf8_lossy(&reply.body).into() }
    }
}

/// The name of the secret, volume, template, tool server, agent and policy statement of ours, and a label of our sandbox.
const OURS: &str = "precious";

/// One of everything, in the team `default`.
struct Scene {
    server: Server,
    sandbox: String,
    process: String,
    snapshot: String,
    build: String,
    blob: String,
    key: String,
    node: String,
    /// A deferred tool call, and its place in the queue.
    decision: String,
    approval: String,
    task: String,
    turn: String,
    /// Secrets of keys.
    lower_roles: [(Role, String); 4],
    plain_admin: String,
    bystander: String,
}

/// A server of its own, since a call that is wrongly let through can do harm.
static SCENE: LazyLock<Scene> = LazyLock::new(|| {
    let server = crate::restart::started();
    let sandbox = server.create(super::small(json!({ "labels": { "kind": OURS }, "record": true })));
    let task = json!({ "sandbox": crate::small(), "argv": ["echo", OURS], "collect": ["/etc/passwd"] });
    let task = crate::farm::submit(&server, task);
    crate::farm::results(&server, &task);
    let (snapshot, process) = (sandbox.snapshot(), sandbox.start("user", "getent hosts a.test || :; cat"));
    let sandbox = text(&sandbox.keep()["id"]);
    server
        .call(
            &format!("PUT /secrets/{OURS}"),
            json!({ "hosts": ["a.test"], "scheme": "bearer", "value": *TOKEN }),
        )
        .ok();
    server.call("POST /volumes", json!({ "name": OURS, "size_bytes": 64 << 20 })).ok();
    let build = server.call("POST /builds", json!({ "names": [OURS], "dockerfile": "FROM base" })).ok();
    assert_eq!(crate::images::finish(&server, &build)["state"], "ready");
    server.call(&format!("PUT /templates/{OURS}/pool"), json!({ "size": 0 })).ok();
    let blob = format!("sha256:{}", sha256(OURS.as_bytes()));
    server.send(&format!("PUT /blobs/{blob}"), &[], OURS).ok();

    let policy = format!("@id({OURS:?}) permit (principal, action, resource);");
    server.call("PUT /policy", json!({ "text": policy })).ok();
    let tools = json!({ "book": { "approval": true } });
    let spec = json!({ "url": "https://a.test/mcp/access", "secret": OURS, "tools": tools });
    server.call(&format!("PUT /tool-servers/{OURS}"), json!({ "spec": spec })).ok();
    let deferred = crate::govern::call(&server, &format!("{OURS}.book"), json!({ "city": OURS }));
    let (decision, approval) = (text(&deferred["decision"]), text(&deferred["approval"]));
    until("its record", || server.call(&format!("GET /audit/{decision}"), json!({})).status == 200);

    let manifest = json!({ "goal": OURS, "component": upload(&server, reporting("", "")) });
    server.call(&format!("PUT /agents/{OURS}"), json!({ "manifest": manifest })).ok();
    let turn =
        text(&server.call(&format!("POST /agents/{OURS}/messages"), json!({ "text": OURS })).ok()["id"]);

    for name in ["strangers", "bystanders"] {
        server.call("POST /teams", json!({ "name": name })).ok();
    }
    let new_key =
        |role, team| server.call("POST /keys", json!({ "name": role, "role": role, "team": team })).ok();
    let [viewer, approver, member] =
        [(Role::Viewer, "viewer"), (Role::Approver, "approver"), (Role::Member, "member")]
            .map(|(role, name)| (role, text(&new_key(name, "default")["secret"])));
    let agent = crate::govern::agent(&server, json!({ "allow": [{ "tool": "*" }] }));
    let lower_roles = [viewer, approver, member, (Role::Agent, agent.key.clone())];
    let bystander = text(&new_key("admin", "bystanders")["secret"]);
    let (key, plain_admin) =
        (text(&new_key("member", "default")["id"]), text(&new_key("admin", "strangers")["secret"]));
    let (build, node) = (text(&build["id"]), text(&server.get("/nodes")["nodes"][0]["id"]));
    Scene {
        server,
        sandbox,
        process,
        snapshot,
        build,
        blob,
        key,
        node,
        decision,
        approval,
        task,
        turn,
        lower_roles,
        plain_admin,
        bystander,
    }
});

impl Scene {
    /// `call` makes the call with a key, or with none. Returns all that was wrong.
    fn check(
        &self,
        name: &str,
        least: Role,
        stranger: Stranger,
        call: impl Fn(Option<&str>) -> Outcome,
    ) -> Vec<String> {
        let mut wrong = Vec::new();
        let mut expect = |who: &str, key, holds: &dyn Fn(&Outcome) -> bool| {
            let outcome = call(key);
            wrong.extend((!holds(&outcome)).then(|| format!("{name}, for {who}: {outcome:?}")));
        };
        let is_denied = |it: &Outcome| it.status == 403 && it.body.contains("permission_denied");
        expect("no key", None, &|it| it.status == 401);
        expect("a made-up key", Some("e2b_0000000000000000000000000000000000000000"), &|it| it.status == 401);
        for (role, key) in &self.lower_roles {
            if !least.admits(*role) {
                expect(&format!("a {role:?}"), Some(key), &is_denied);
            } else if least <= Role::Approver {
                expect(&format!("a {role:?}"), Some(key), &|it| it.status == 200);
            }
        }
        let is_discreet = |it: &Outcome| {
            let ours = [OURS, &self.sandbox, &self.snapshot, &self.build, &self.key, &self.approval];
            ours.iter().all(|mark| !it.body.contains(mark))
        };
        let theirs = if stranger == Stranger::Unaware { &self.bystander } else { &self.plain_admin };
        expect("another team", Some(theirs), &|it| match stranger {
            _ if least == Role::Operator => is_denied(it),
            Stranger::Hidden => it.status == 404 && !it.body.contains("route_not_found"),
            Stranger::Apart | Stranger::Unaware => it.status < 300 && is_discreet(it),
            Stranger::Harmless => it.status < 500 && is_discreet(it),
        });
        wrong
    }

    #[track_caller]
    fn assert_unharmed(&self, wrong: &[String]) {
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
        let processes = self.server.get(&format!("/sandboxes/{}/processes", self.sandbox));
        let is_alive = |it: &Value| it["id"] == self.process && it["exit"].is_null();
        assert!(processes["processes"].as_array().unwrap().iter().any(is_alive), "{processes}");
        assert_eq!(self.server.get("/secrets")["secrets"][0]["version"], 1);
        assert_eq!(self.server.get("/policy")["version"], 1);
        assert_ne!(self.server.get(&format!("/agents/{OURS}"))["state"], "stopped");
        assert_eq!(self.server.get(&format!("/approvals/{}", self.approval))["state"], "pending");
        for path in [
            format!("/tool-servers/{OURS}"),
            format!("/snapshots/{}", self.snapshot),
            format!("/volumes/{OURS}"),
            format!("/templates/{OURS}"),
        ] {
            self.server.get(&path);
        }
    }

    /// With exactly these headers, and not the server's own key.
    fn send(&self, route: &str, headers: &[(&str, &str)], body: &Value) -> Outcome {
        let mut headers = headers.to_vec();
        if headers.iter().all(|(name, _)| *name != "authorization") {
            headers.push(("authorization", ""));
        }
        self.server.send(route, &headers, body.to_string()).into()
    }
}

/// Each `METHOD PATH` that a router's source adds by `.route(`. The method is `ANY` if it names none.
fn routes_in(source: &str) -> Vec<String> {
    let router = source.split(".with_state(").next().unwrap();
    let mut routes = Vec::new();
    for call in router.split(".route(").skip(1) {
        let path = call.split('"').nth(1).unwrap();
        let words: Vec<_> =
            call.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_' && c != ':').collect();
        let mut methods: Vec<_> = ["get", "head", "post", "put", "patch", "delete"]
            .into_iter()
            .filter(|method| words.contains(&&*format!("{method}(")))
            .collect();
        if methods.is_empty() {
            methods.push("any");
        }
        routes.extend(methods.iter().map(|method| format!("{} {path}", method.to_uppercase())));
    }
    routes
}

#[track_caller]
fn assert_covered(mut served: Vec<String>, mut listed: Vec<String>) {
    served.sort();
    listed.sort();
    let missing: Vec<_> = served.iter().filter(|it| !listed.contains(it)).collect();
    assert!(missing.is_empty(), "say who may call {missing:?}");
    assert_eq!(listed, served);
}
