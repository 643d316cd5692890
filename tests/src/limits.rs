//! Requests that can be made in any size, each with the limit that the manual states.

use crate::{Reply, Sandbox};
use serde_json::{Value, json};

pub struct Sized {
    pub what: &'static str,
    /// A size that users really send, if the request can be repeated and ten times that is allowed.
    pub usual: Option<usize>,
    /// A size just past the limit.
    pub past: usize,
    /// What the refusal says.
    pub mention: &'static str,
    /// One that starts with `.` is the sandbox's own.
    route: &'static str,
    body: fn(usize) -> Value,
}

impl Sized {
    /// The request is made first, so that sending it can be timed alone.
    pub fn request<'a>(&self, sandbox: &'a Sandbox<'_>, size: usize) -> impl FnOnce() -> Reply + 'a {
        let route = self.route.replace("SIZE", &size.to_string());
        let route = route.strip_prefix('.').map_or(route.clone(), |own| sandbox.route(own));
        let body = (self.body)(size).to_string();
        move || sandbox.server.send(&route, &[], body)
    }
}

fn text(length: usize) -> String {
    "x".repeat(length)
}

fn list(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (1..=count).map(item).collect()
}

/// Each takes 16 bytes.
fn pairs(count: usize) -> Value {
    Value::Object((0..count).map(|at| (format!("V{at:07}"), text(6).into())).collect())
}

fn hosts(count: usize) -> Value {
    list(count, |at| format!("host-{at}.test").into())
}

fn allowing(entry: Value) -> Value {
    json!({ "grant": { "allow": [entry] } })
}

fn task(field: &str, value: Value) -> Value {
    json!({ "argv": ["true"], "sandbox": {}, field: value })
}

fn secret(field: &str, value: Value) -> Value {
    let mut secret = json!({ "hosts": ["a.test"], "scheme": "bearer", "value": "v" });
    secret[field] = value;
    secret
}

pub fn sized() -> Vec<Sized> {
    const CREATE: &str = "POST /sandboxes";
    const EXEC: &str = ".POST /exec";
    const GRANT: &str = ".PUT /grant";
    let one = |what, usual, past, mention, route, body: fn(usize) -> Value| Sized {
        what,
        usual,
        past,
        mention,
        route,
        body,
    };
    vec![
        one("CPUs", None, 33, "to 32,", CREATE, |n| json!({ "cpus": n })),
        one("MiB of memory", None, (1 << 20) + 1, "1048576", CREATE, |n| json!({ "memory_bytes": n << 20 })),
        one("MiB of disk", None, (512 << 10) + 1, "524288", CREATE, |n| json!({ "disk_bytes": n << 20 })),
        one(
            "Volumes",
            None,
            5,
            "to 4,",
            CREATE,
            |n| json!({ "volumes": list(n, |at| json!({ "volume": format!("v{at}"), "path": format!("/v{at}") })) }),
        ),
        one(
            "MiB of a volume",
            None,
            (512 << 10) + 1,
            "524288",
            "POST /volumes",
            |n| json!({ "name": "v", "size_bytes": n << 20 }),
        ),
        one("Seconds of TTL", None, 365 * 86_400 + 1, "31536000", CREATE, |n| json!({ "ttl_seconds": n })),
        one("Letters of a name", None, 64, "1 to 63 letters", CREATE, |n| json!({ "name": text(n) })),
        one("Labels", None, 1025, "16384", CREATE, |n| json!({ "labels": pairs(n) })),
        one("Forks", Some(2), 65, "to 64,", ".POST /fork", |n| json!({ "count": n })),
        one("A pool's size", None, 4097, "4096", "PUT /templates/base/pool", |n| json!({ "size": n })),
        one(
            "A hint's count",
            None,
            4097,
            "4096",
            "POST /hints",
            |n| json!({ "template": "base", "count": n }),
        ),
        one(
            "Seconds of a hint",
            None,
            3601,
            "3600",
            "POST /hints",
            |n| json!({ "template": "base", "ttl_seconds": n }),
        ),
        one(
            "Milliseconds of timeout",
            None,
            365 * 86_400_000 + 1,
            "31536000000",
            EXEC,
            |n| json!({ "argv": ["true"], "timeout_ms": n }),
        ),
        one(
            "Variables",
            Some(1000),
            16_385,
            "262144",
            EXEC,
            |n| json!({ "argv": ["true"], "env": pairs(n) }),
        ),
        one(
            "Arguments",
            Some(10_000),
            131_073,
            "2097152",
            EXEC,
            |n| json!({ "argv": list(n, |at| if at == 1 { "true".into() } else { text(7).into() }) }),
        ),
        one(
            "Bytes of one argument",
            Some(10_000),
            128 << 10,
            "131071",
            EXEC,
            |n| json!({ "argv": ["true", text(n)] }),
        ),
        one(
            "Bytes of stdin",
            Some(1 << 20),
            16 << 20,
            "16 MiB",
            EXEC,
            |n| json!({ "argv": ["wc", "-c"], "stdin": text(n) }),
        ),
        one(
            "A grant's entries",
            Some(100),
            1001,
            "at most 1000 entries",
            GRANT,
            |n| json!({ "grant": { "allow": list(n, |at| json!({ "host": format!("host-{at}.test") })) } }),
        ),
        one("An entry's ports", Some(6), 65, "1 to 64 values", GRANT, |n| {
            allowing(json!({ "host": "a.test", "ports": list(n, Value::from) }))
        }),
        one("An entry's paths", Some(6), 65, "1 to 64 values", GRANT, |n| {
            allowing(json!({ "host": "a.test", "paths": list(n, |at| format!("/{at}/**").into()) }))
        }),
        one("A policy's statements", Some(100), 3000, "128 KiB", "PUT /policy", |n| {
            let forbid = |at| format!("forbid (principal, action, resource == Host::\"h{at}.test\");\n");
            json!({ "text": (1..n).map(forbid).collect::<String>() + "permit (principal, action, resource);" })
        }),
        one("Bytes of a secret", Some(1000), (16 << 10) + 1, "to 16384,", "PUT /secrets/sized", |n| {
            secret("value", text(n).into())
        }),
        one("A secret's hosts", Some(6), 65, "to 64,", "PUT /secrets/sized", |n| secret("hosts", hosts(n))),
        one("A secret's variables", None, 9, "to 8,", "PUT /secrets/sized", |n| {
            secret("env", list(n, |at| format!("V{at}").into()))
        }),
        one("Rows of a page", Some(100), 1001, "1000", "GET /audit?page_size=SIZE", |_| json!({})),
        one(
            "A Dockerfile's instructions",
            None,
            1001,
            "at most 1000 instructions",
            "POST /builds",
            |n| json!({ "names": ["t"], "dockerfile": format!("FROM base\n{}", "RUN true\n".repeat(n - 1)) }),
        ),
        one(
            "Bytes of a Dockerfile",
            None,
            (1 << 20) + 1,
            "limit of 1 MiB",
            "POST /builds",
            |n| json!({ "names": ["t"], "dockerfile": format!("FROM base\n#{}", text(n - 11)) }),
        ),
        one(
            "A recipe's steps",
            None,
            1001,
            "1000",
            "POST /builds",
            |n| json!({ "names": ["t"], "recipe": { "base": "base", "steps": list(n, |_| json!({ "run": ["true"] })) } }),
        ),
        one("A group's rollouts", None, 65, "to 64,", "POST /tasks", |n| task("count", n.into())),
        one("Seconds to a task's deadline", None, 30 * 86_400 + 1, "2592000", "POST /tasks", |n| {
            task("deadline_seconds", n.into())
        }),
        one("Tasks to come after", None, 65, "to 64,", "POST /tasks", |n| {
            task("after", list(n, |at| format!("tk{at}").into()))
        }),
        one("Paths to collect", None, 33, "to 32,", "POST /tasks", |n| {
            task("collect", list(n, |at| format!("/{at}").into()))
        }),
    ]
}
