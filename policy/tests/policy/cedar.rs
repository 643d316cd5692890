//! The team's policy.

use crate::{Setting, check};
use coppice_policy::Policy;

const ALL: &str = "permit (principal, action, resource);";
const NO_DELETES: &str =
    r#"@id("no-deletes") forbid (principal, action, resource) when { context.method == "DELETE" };"#;

fn under(statements: &[&str]) -> Setting {
    Setting::from("allow = [{ host = '*.org', ports = [443, 22] }, { host = '8.8.8.8' }, { tool = '*' }]")
        .under(&statements.join("\n"))
}

fn policy(statements: &[&str]) -> Policy {
    Policy::parse(&statements.join("\n"), 1).unwrap()
}

fn when(condition: &str) -> String {
    format!("permit (principal, action, resource) when {{ {condition} }};")
}

#[test]
fn a_call_needs_its_grant_a_permit_and_no_forbid() {
    check(under(&["// Nothing yet."]), &[("a.org 443 8.8.8.8", "Irreversible")]);
    let statements = [
        r#"permit (principal is Sandbox, action == Action::"http", resource);"#,
        NO_DELETES,
        r#"forbid (principal, action, resource == Host::"b.org");"#,
        r#"forbid (principal, action, resource == Host::"c.org") when { context.path like "/admin*" };"#,
    ];
    check(
        under(&statements),
        &[
            ("a.org 443 8.8.8.8 GET /", "Read"),
            ("a.com 443 8.8.8.8 GET /", "host_not_granted"),
            ("a.org 443 8.8.8.8 delete /", "policy_forbids"),
            ("a.org 443 8.8.8.8 POST / overridden", "ambiguous_request"),
            ("a.org 443 8.8.8.8", "request_not_granted"),
            ("a.org 22 8.8.8.8", "policy_not_permitted"),
            ("tool a.b {}", "policy_not_permitted"),
            ("b.org 443 8.8.8.8 GET /", "policy_forbids"),
            ("8.8.8.8=b.org 443 8.8.8.8 GET /", "policy_forbids"),
            ("lookup b.org", "policy_forbids"),
            ("lookup c.org", "Read"),
            ("c.org 443 8.8.8.8 GET //%61dmin/x", "policy_forbids"),
            ("c.org 443 8.8.8.8 GET /x/../admin", "ambiguous_path"),
            ("a.org 443 8.8.8.8 GET /x/../admin", "Read"),
        ],
    );
    assert_eq!(under(&statements).decide("a.org 443 8.8.8.8 DELETE /").rules, ["no-deletes"]);
}

#[test]
fn a_forbid_can_defer_and_a_denial_wins() {
    let statements = [
        ALL,
        r#"@defer forbid (principal, action, resource == Tool::"shop.pay") when { context.cents > 10000 };"#,
        r#"forbid (principal, action, resource) when { context.args.hasTag("to") && context.args.getTag("to") like "*rival*" };"#,
        r#"forbid (principal, action, resource) when { context.numbers.hasTag("n") && context.numbers.getTag("n") > 2 };"#,
    ];
    let setting = || under(&statements).with_terms("amount = 'price'");
    check(
        setting(),
        &[
            (r#"tool shop.pay {"price": 100}"#, "Irreversible"),
            (r#"tool shop.pay {"price": 100.001}"#, "defer policy_defers"),
            (r#"tool shop.pay {"price": 200, "to": ["rival"]}"#, "policy_forbids"),
            (r#"tool shop.pay {"price": 1, "n": 2}"#, "Irreversible"),
            (r#"tool shop.pay {"price": 1, "n": 2.1}"#, "policy_forbids"),
        ],
    );
    check(
        setting().approved(),
        &[
            (r#"tool shop.pay {"price": 200}"#, "Irreversible"),
            (r#"tool shop.pay {"price": 200, "to": "rival"}"#, "policy_forbids"),
        ],
    );
    check(
        under(&statements[1..2]).with_terms("amount = 'price'"),
        &[(r#"tool shop.pay {"price": 200}"#, "policy_not_permitted")],
    );
}

#[test]
fn an_answer_is_not_reused_for_other_arguments() {
    check(
        under(&[ALL, r#"forbid (principal, action, resource) when { Texts::"".hasTag("to") };"#]),
        &[("tool a.b {}", "Irreversible"), (r#"tool a.b {"to": "x"}"#, "policy_forbids")],
    );
}

#[test]
fn any_error_denies() {
    let overflows = "context.port * 9223372036854775807 < 0";
    let cases = [("a.org 443 8.8.8.8 GET /", "policy_error")];
    check(under(&[ALL, &when(overflows)]), &cases);
    check(under(&[ALL, &when(overflows).replace("permit", "forbid")]).approved(), &cases);
    let broken = Setting { policy: Policy::broken(2), ..under(&[]) };
    check(broken, &[cases[0], ("lookup a.org", "policy_error"), ("tool a.b {}", "policy_error")]);
}

#[test]
fn a_malformed_policy_names_its_fault() {
    for (text, expected) in [
        (format!("{ALL}\nforbid (principal, action, resource) when {{ == }};"), "line 2: "),
        (when("context.mehtod == \"GET\""), "mehtod"),
        (when("context.port like \"4*\""), "String"),
        ("permit (principal, action == Action::\"fly\", resource);".to_owned(), "fly"),
        ("permit (principal == ?principal, action, resource);".to_owned(), "templates"),
        (format!("@defer {ALL}"), "goes on a forbid"),
        (NO_DELETES.repeat(2), "must be unique"),
        (ALL.repeat(4000), "128 KiB"),
    ] {
        let error = Policy::parse(&text, 1).err().expect(expected).to_string();
        assert!(error.contains(expected), "{expected}: {error}");
    }
}

#[test]
fn deep_nesting_is_refused_and_needs_none_of_the_callers_stack() {
    let test = || {
        let nested = |depth: usize| format!("{}true{}", "(".repeat(depth), ")".repeat(depth));
        for condition in [
            nested(50_000),
            format!("1 / {}", nested(50_000)),
            format!("{}{}", format!("{};,", "[".repeat(100)).repeat(500), "]".repeat(50_000)),
            format!("true{}", " && true".repeat(10_000)),
            format!("1{} > 0", "+1".repeat(50_000)),
            format!("context{}", ".a".repeat(50_000)),
            format!("{}true", "if true then true else ".repeat(5000)),
        ] {
            let error = Policy::parse(&when(&condition), 1).err().unwrap().to_string();
            assert!(error.contains("256 operators"), "{condition:.40}: {error}");
        }
        let text = format!("context.host != \"\\\"{0}\" // {0}\n", "(".repeat(300));
        for condition in [nested(250), format!("true{}", " && true".repeat(250)), text] {
            check(under(&[&when(&condition), &when(&condition)]), &[("a.org 443 8.8.8.8 GET /", "Read")]);
        }
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn a_new_permit_or_a_lost_forbid_widens() {
    let (reads, defers) = (when("context.effect == \"read\""), format!("@defer {NO_DELETES}"));
    let widens = |before: &[&str], after: &[&str]| policy(before).is_widened_by(&policy(after));
    assert!(!widens(&[], &[ALL]));
    assert!(!widens(&[ALL], &[NO_DELETES, ALL]));
    assert!(!widens(&[ALL, &reads], &[&reads]));
    assert!(widens(&[&reads], &[&reads, ALL]));
    assert!(widens(&[&reads], &[]));
    assert!(widens(&[ALL, NO_DELETES], &[ALL]));
    assert!(widens(&[ALL, NO_DELETES], &[ALL, &defers]));
}

#[test]
fn a_widening_is_revoked_and_later_changes_stay() {
    let revoked = |before: &[&str], after: &[&str], present: &[&str]| {
        under(&[&policy(present).without(&policy(before), &policy(after))])
    };
    let (get, put, delete) =
        ("a.org 443 8.8.8.8 GET /", "a.org 443 8.8.8.8 PUT /", "a.org 443 8.8.8.8 DELETE /");
    let (reads, no_puts) = (when("context.effect == \"read\""), NO_DELETES.replace("DELETE", "PUT"));
    let later = r#"forbid (principal, action, resource == Host::"b.org");"#;
    check(
        revoked(&[&reads], &[&reads, ALL], &[&reads, ALL, later]),
        &[(get, "Read"), (put, "policy_not_permitted"), ("b.org 443 8.8.8.8 GET /", "policy_forbids")],
    );
    check(revoked(&[&reads], &[ALL], &[ALL]), &[(get, "Read"), (put, "policy_not_permitted")]);
    check(revoked(&[&reads], &[], &[]), &[(get, "Read"), (put, "policy_not_permitted")]);
    check(
        revoked(&[ALL, NO_DELETES], &[ALL, &no_puts], &[ALL, &no_puts]),
        &[(get, "Read"), (put, "policy_forbids"), (delete, "policy_forbids")],
    );
    // With no statement left it would allow everything.
    check(revoked(&[later], &[later, ALL], &[ALL]), &[(get, "policy_forbids")]);
}

#[test]
fn a_forbid_that_no_call_could_match_is_refused() {
    for (statement, advice) in [
        (r#"forbid (principal, action, resource == Host::"API.test");"#, "lower case"),
        (r#"forbid (principal, action, resource == Host::"*.test");"#, "context.host like"),
        (r#"forbid (principal, action, resource) when { resource == Tool::"shop.*" };"#, "context.tool like"),
        (r#"forbid (principal == Sandbox::"work", action, resource);"#, "not its name"),
        (
            r#"forbid (principal, action, resource) when { context.public && "put" == context.method };"#,
            "upper case",
        ),
        (r#"forbid (principal, action, resource) when { context.effect == "write" };"#, "idempotent"),
        ("@Defer forbid (principal, action, resource);", "write @defer"),
    ] {
        let error = Policy::parse(statement, 1).err().expect(statement).to_string();
        assert!(error.contains(advice), "{statement}: {error}");
    }
    let possible = r#"forbid (principal == Sandbox::"sb0123456789abcdef", action, resource == Host::"2001:db8::1")
        when { context.tool == "" };"#;
    assert!(Policy::parse(possible, 1).is_ok());
}
