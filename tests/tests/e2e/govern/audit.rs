//! What `audit verify` finds in an export and in the database, and retention.

use super::{add_tools, assert_mentions, call, cli, team, why, write};
use crate::text;
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use coppice_tests::{Postgres, Server, until};
use rustix::process::Signal;
use serde_json::{Value, json};

#[test]
fn verify_finds_a_changed_dropped_or_reordered_record() {
    let team = team("audit");
    add_tools(&team, "shop", "audit", json!({}));
    let book = |city: &str| why(&team, &call(&team, "shop.book", json!({ "city": city }))["decision"]);
    let verify = |request: Value| team.call("POST /audit/verify", request).ok();
    book("oslo");
    let earlier = verify(json!({}));
    let second = text(&book("bergen")["decision"]["id"]);
    book("molde");
    for depth in [124, 125] {
        let nested = (0..depth).fold(json!(0), |inner, _| json!([inner]));
        let called = call(&team, "shop.book", json!({ "city": "deep", "extra": nested }));
        assert_eq!(why(&team, &called["decision"])["decision"]["arguments"]["city"], "deep");
    }
    let later = verify(json!({ "checkpoint": earlier["checkpoint"] }));
    assert!(
        later["problems"] == json!([]) && later["records"].as_u64() > earlier["records"].as_u64(),
        "{later}"
    );
    cli(&team, "audit verify").ok();
    assert_mentions(&cli(&team, "audit ls --kind tool --verdict allow").ok(), &[&second]);
    assert!(!cli(&team, "audit ls --verdict deny").ok().contains(&second));

    let export = cli(&team, "audit export").ok();
    assert!(!export.contains(*coppice_tests::TOKEN));
    let lines: Vec<_> = export.lines().map(String::from).collect();
    let parse = |line: &str| serde_json::from_str::<Value>(line).unwrap();
    let (last, public_key) = (lines.len() - 1, text(&later["public_key"]));
    for (position, line) in lines.iter().enumerate().take(last).skip(1) {
        assert_eq!(parse(line)["position"], position, "{line}");
    }
    let end = parse(&lines[last])["checkpoint"].take();
    let signed = format!("coppice audit {} {} {}", text(&end["team"]), last - 1, text(&end["hash"]));
    let verifier = UnparsedPublicKey::new(&ED25519, hex::decode(&public_key).unwrap());
    verifier.verify(signed.as_bytes(), &hex::decode(text(&end["signature"])).unwrap()).unwrap();

    let offline = team.with_key("none");
    let verify_file = |lines: &[String], key: &str| {
        write(&offline, "export.jsonl", &(lines.join("\n") + "\n"));
        cli(&offline, &format!("audit verify export.jsonl --public-key {key}"))
    };
    verify_file(&lines, &public_key).ok();
    let at = lines.iter().position(|line| line.contains("bergen")).unwrap();
    let edited = |edit: &dyn Fn(&mut Vec<String>)| {
        let mut lines = lines.clone();
        edit(&mut lines);
        lines
    };
    for (flaw, lines) in [
        ("changed", edited(&|lines| lines[at] = lines[at].replace("bergen", "berlin"))),
        ("dropped", edited(&|lines| drop(lines.remove(at)))),
        ("reordered", edited(&|lines| lines.swap(at, at + 1))),
        ("without its first record", edited(&|lines| drop(lines.remove(1)))),
        ("without its last record", edited(&|lines| drop(lines.remove(last - 1)))),
        ("cut short", edited(&|lines| lines.truncate(at))),
    ] {
        let ran = verify_file(&lines, &public_key);
        assert_eq!(ran.code, 1, "{flaw}: {ran:?}");
    }
    assert_eq!(verify_file(&lines, &"11".repeat(32)).code, 1);

    let rest: Vec<_> =
        cli(&team, &format!("audit export --after {at}")).ok().lines().map(String::from).collect();
    assert_eq!(rest[1], lines[at + 1]);
    verify_file(&rest, &public_key).ok();
}

#[test]
fn verify_finds_what_was_done_to_the_database_and_retention_leaves_a_log_that_verifies() {
    let (mut server, postgres) = (Server::private(), Postgres::shared());
    let database = postgres.new_database();
    server.database = Some(database.clone());
    server.start();
    let sql = |statements: &str| postgres.query(&database, statements);
    let act = |server: &Server| drop(server.call("POST /keys", json!({ "name": "one" })).ok());
    let problems = |server: &Server, request: Value| {
        server.call("POST /audit/verify", request).ok()["problems"].to_string()
    };
    (0..5).for_each(|_| act(&server));
    assert_eq!(problems(&server, json!({})), "[]");
    sql("CREATE TABLE old_audit AS TABLE audit; CREATE TABLE old_chains AS TABLE chains");

    for (change, problem) in [
        ("UPDATE audit SET line = replace(line, 'POST', 'HEAD') WHERE position = 2", "has been changed"),
        ("DELETE FROM audit WHERE position = 2", "dropped or reordered"),
        (
            "UPDATE audit SET line = it.line FROM old_audit AS it WHERE audit.position IN (2, 3) AND it.position = 5 - audit.position",
            "dropped or reordered",
        ),
    ] {
        sql(change);
        assert_mentions(&problems(&server, json!({})), &[problem]);
        sql(
            "DELETE FROM audit WHERE position <= 3; INSERT INTO audit SELECT * FROM old_audit WHERE position <= 3",
        );
    }
    act(&server);
    let kept = server.call("POST /audit/verify", json!({})).ok()["checkpoint"].take();
    sql(
        "DELETE FROM audit; INSERT INTO audit TABLE old_audit; DELETE FROM chains; INSERT INTO chains TABLE old_chains",
    );
    assert_eq!(problems(&server, json!({})), "[]");
    assert_mentions(&problems(&server, json!({ "checkpoint": kept })), &["rolled back"]);

    assert!(server.stop(Signal::INT));
    let mut up = server.up();
    up.env("COPPICE_AUDIT_RETENTION", "1s");
    server.start_as(up);
    until("old records to go", || sql("SELECT COUNT(*) FROM audit WHERE position <= 5") == "0");
    assert_eq!(problems(&server, json!({})), "[]");
    assert!(!cli(&server, "audit export").ok().contains(r#""position":1,"#));
}
