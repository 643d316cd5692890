//! Files of any size, and directories with their modes and links.

use crate::{sandbox, sha256, small};
use coppice_tests::{Server, pattern, run};
use serde_json::json;
use std::{io::Write, net::TcpStream, process::Command};

#[test]
fn files_round_trip_even_when_larger_than_ram_and_a_full_disk_is_an_error() {
    let sandbox = Server::shared().create(small());
    let put = |path: &str, data: Vec<u8>| {
        sandbox.server.send(&sandbox.route(&format!("PUT /files?path={path}")), &[], data)
    };
    for size in [0, 19_000, 200 << 20] {
        let data = pattern(size);
        put("new/a%20b", data.clone()).ok();
        assert_eq!(sandbox.sh("stat -c '%s %U' 'new/a b'"), format!("{size} user"));
        let back = sandbox.server.send(&sandbox.route("GET /files?path=/home/user/new/a%20b"), &[], "");
        assert_eq!((back.status, sha256(&back.body)), (200, sha256(&data)));
    }
    sandbox.sh("fallocate -l $(($(df --output=avail . | tail -1) - 100))K filler");
    assert_eq!(put("more", pattern(200 << 10)).code(), "disk_full");
    assert_eq!(sandbox.sh("rm filler; echo recovered"), "recovered");
}

#[test]
fn file_errors_are_specific() {
    let sandbox = sandbox();
    sandbox.sh("mkfifo pipe");
    for (route, code) in [
        ("GET /files?path=nonesuch", "file_not_found"),
        ("GET /archive?path=nonesuch", "file_not_found"),
        ("GET /files?path=/tmp", "is_a_directory"),
        ("GET /files?path=/etc/shadow", "permission_denied"),
        ("GET /files?path=/etc/shadow&user=root", "ok"),
        ("GET /files?path=pipe", "invalid_argument"),
        ("GET /files", "invalid_argument"),
        ("PUT /files?path=/etc/passwd", "permission_denied"),
        ("PUT /files?path=script&mode=rwx", "invalid_argument"),
        ("PUT /files?path=script&mode=750", "ok"),
        ("PUT /archive?path=not-a-tar", "invalid_argument"),
        ("PUT /files?path=x&user=nobody-here", "unknown_user"),
    ] {
        assert_eq!(sandbox.call(route, json!({})).code(), code, "{route}");
    }
    assert_eq!(sandbox.sh("stat -c %a script"), "750");
}

#[test]
fn an_upload_that_is_cut_short_fails_and_leaves_the_old_file() {
    let sandbox = sandbox();
    sandbox.sh("echo old > short");
    let mut stream = TcpStream::connect(&sandbox.server.address).unwrap();
    let head = format!("Host: x\r\nAuthorization: Bearer {}\r\nContent-Length: 100", sandbox.server.key);
    write!(
        stream,
        "PUT /api/v1/sandboxes/{}/files?path=short HTTP/1.1\r\n{head}\r\n\r\nonly this",
        sandbox.id
    )
    .unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let answer = std::io::read_to_string(stream).unwrap();
    assert!(!answer.contains("200 OK"), "{answer}");
    assert_eq!(sandbox.sh("while ls .coppice* &> /dev/null; do sleep 0.1; done; cat short"), "old");
}

#[test]
fn cp_keeps_modes_and_links_both_ways() {
    let (sandbox, other, folder) = (sandbox(), sandbox(), tempfile::tempdir().unwrap());
    let here = |script: &str| run(Command::new("bash").args(["-ec", script]).current_dir(&folder), b"").ok();
    let cp = |from: &str, to: &str| run(sandbox.server.command(&["cp", from, to]).current_dir(&folder), b"");
    let (there, list) = (
        |path: &str| format!("{}:{path}", sandbox.id),
        r"find . -printf '%p %y %m %n %l\n' | LC_ALL=C sort; cat run.sh",
    );
    here(
        "mkdir -p tree/{empty,locked,'é x'}; cd tree; echo hi > run.sh; chmod 750 run.sh; ln run.sh hard; ln -s ../gone locked/soft; chmod 555 locked",
    );
    let expected = here(&format!("cd tree; {list}"));

    cp("tree", &there("renamed")).ok();
    cp("tree", &there("/tmp")).ok();
    cp("tree/.", &there("contents")).ok();
    cp("tree", &there("")).ok();
    for path in ["renamed", "/tmp/tree", "contents", "tree"] {
        assert_eq!(sandbox.sh(&format!("cd {path}; {list}")), expected);
    }
    cp(&there("renamed"), &format!("{}:across", other.id)).ok();
    cp(&format!("{}:across", other.id), "back").ok();
    assert_eq!(here(&format!("cd back; {list}")), expected);
    cp(&there("renamed/run.sh"), ".").ok();
    assert_eq!(here("stat -c %a run.sh"), "750");

    cp(&there("/proc/version"), "version").ok();
    assert_eq!(here("cat version"), sandbox.sh("cat /proc/version"));

    cp(&there("/dev/null"), "x").fails(1, "not a file, directory or link");
    cp("nonesuch", &there("x")).fails(1, "cannot read nonesuch");
    cp(&there("nonesuch"), "x").fails(1, "file_not_found");
    cp("tree", &there("/etc")).fails(1, "permission_denied");
}
