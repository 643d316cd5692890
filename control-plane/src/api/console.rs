//! The console's files, which are in the binary. They are the same for everyone, so they take no key.

use axum::{
    Router,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each with its path and its type.
const FILES: [(&str, &str, &str); 6] = [
    ("/console/", "text/html; charset=utf-8", include_str!("../../../console/index.html")),
    ("/console/icon.svg", "image/svg+xml", include_str!("../../../console/icon.svg")),
    ("/console/console.css", "text/css; charset=utf-8", include_str!("../../../console/dist/console.css")),
    ("/console/console.js", SCRIPT, include_str!("../../../console/dist/console.js")),
    ("/console/emulator.js", SCRIPT, include_str!("../../../console/dist/emulator.js")),
    (
        "/console/licences.txt",
        "text/plain; charset=utf-8",
        include_str!("../../../console/dist/licences.txt"),
    ),
];

fn serve(kind: &str, content: &'static str, asked: &HeaderMap) -> Response {
    let tag = format!("\"{:.32}\"", blake3::hash(content.as_bytes()).to_hex());
    let headers = [
        ("content-type", kind),
        ("etag", &tag),
        ("cache-control", "no-cache"),
        ("content-security-policy", POLICY),
        ("cross-origin-opener-policy", "same-origin"),
        ("referrer-policy", "no-referrer"),
        ("x-content-type-options", "nosniff"),
    ];
    match asked.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, content).into_response(),
    }
}

pub fn router() -> Router {
    let onward = get(async || Redirect::temporary("console/"));
    FILES.into_iter().fold(
        Router::new().route("/", onward.clone()).route("/console", onward),
        |router, (path, kind, content)| {
            router.route(path, get(async move |asked: HeaderMap| serve(kind, content, &asked)))
        },
    )
}
