//! The manual against the product: its commands are run, and its links lead somewhere.

mod reference;

use crate::govern::assert_mentions;
use coppice_tests::{Server, cached, coppice, run};
use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// On the line before a block that cannot run here, followed by the reason.
const NOT_RUN: &str = "<!-- Not run by the tests: ";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

/// Its shell and Python blocks, as one script.
fn script_of(page: &str) -> String {
    let text = fs::read_to_string(root().join(page)).unwrap();
    let parts = Vec::from_iter(text.split("```"));
    let blocks = parts
        .chunks_exact(2)
        .filter(|it| !it[0].trim_end().lines().last().unwrap_or_default().starts_with(NOT_RUN));
    let script = blocks.filter_map(|it| match it[1].split_once('\n').unwrap() {
        ("sh", code) => Some(code.to_owned()),
        ("python", code) => {
            let python = cached(if code.contains("e2b") {
                "test-e2b/new/bin/python"
            } else {
                "test-sdk/env/bin/python"
            });
            Some(format!("{} << 'PYTHON'\n{code}PYTHON\n", python.display()))
        }
        _ => None,
    });
    script.collect()
}

/// In an empty folder, on a machine of its own as far as ports and processes go. Returns what it printed.
fn follow(page: &str) -> String {
    let server = Server::private();
    let (folder, program) = (server.folder.path().join("home"), PathBuf::from(coppice().get_program()));
    fs::create_dir(&folder).unwrap();
    fs::write(server.folder.path().join("script"), script_of(page)).unwrap();
    let mut shell = Command::new(root().join("tests/isolate.sh"));
    shell.args(["bash", "-euxo", "pipefail", "../script"]).current_dir(folder);
    shell.env("PATH", format!("{}:{}", program.parent().unwrap().display(), env::var("PATH").unwrap()));
    shell.env("COPPICE_DATA_DIR", &server.data).env("COPPICE_NODE_VMM", coppice_tests::vmm());
    run(shell.env_remove("COPPICE_URL").env_remove("COPPICE_API_KEY"), b"").ok()
}

#[test]
fn the_readme() {
    assert_mentions(&follow("README.md"), &["42\n", "D /home/user/note", "\none\n"]);
}

#[test]
fn the_harness_authors_guide() {
    assert_mentions(&follow("docs/guides/harness.md"), &["fixed by a + b", "E2B says 42"]);
}

#[test]
fn the_trainers_guide() {
    assert_mentions(&follow("docs/guides/training.md"), &["reward 3", "same setup", "stable"]);
}

#[test]
fn the_operators_guide() {
    assert_mentions(
        &follow("docs/guides/operating.md"),
        &["quota_exceeded", "1 running", "still here", "coppice_api_requests_total"],
    );
}

#[test]
fn the_security_reviewers_guide() {
    let wanted = [
        "\n0 copies in the guest",
        "request_not_granted",
        "approval_pending",
        "GET /orders with the secret",
        "POST /orders with the secret",
        "the forgery is caught",
    ];
    assert_mentions(&follow("docs/guides/security-review.md"), &wanted);
}

fn pages(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let found = entries.flat_map(|it| {
        if it.is_dir() && it.starts_with(root().join("docs")) { pages(&it) } else { vec![it] }
    });
    found.filter(|it| it.extension().is_some_and(|it| it == "md")).collect()
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let slug = |line: &str| {
        line.trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "")
            .replace(' ', "-")
    };
    fs::read_to_string(page).unwrap().lines().any(|line| line.starts_with('#') && slug(line) == anchor)
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for page in pages(&root()) {
        let text = fs::read_to_string(&page).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|it| Some(it.split_once(')')?.0))
            .filter(|it| !it.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || has_heading(&target, anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
