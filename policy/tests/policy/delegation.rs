//! Ways in which a delegated grant might try to get past its parent's.

use crate::{Setting, check, grant, now};
use coppice_policy::Grant;
use std::time::Duration;

fn delegated(parent: &str, child: &str) -> Grant {
    grant(parent).narrow_to(grant(child)).unwrap()
}

#[test]
fn demands_come_along() {
    let parent = r#"allow = [
        { host = "*.org" },
        { host = "a.org", methods = ["POST"], approval = true },
        { host = "9.9.9.0/24", marks = ["private"] },
        { tool = "fs.*", args.path.under = "/var" },
        { tool = "fs.delete", args.path.under = "/var/log", approval = true },
    ]"#;
    check(
        delegated(parent, "allow = [{ host = 'a.org' }, { tool = 'fs.delete' }]"),
        &[
            ("a.org 443 8.8.8.8 GET /", "Read"),
            ("a.org 443 8.8.8.8 POST /", "defer approval_required"),
            ("a.org 443 9.9.9.9 GET /", "Read +private"),
            (r#"tool fs.delete {"path": "/var/a"}"#, "Irreversible"),
            (r#"tool fs.delete {"path": "/var/log/a"}"#, "defer approval_required"),
            (r#"tool fs.delete {"path": "/etc"}"#, "out_of_scope"),
        ],
    );
}

#[test]
fn what_is_ambiguous_to_the_parent_stays_refused() {
    let (parent, child) =
        ("allow = [{ host = 'a.org' }, { host = 'a.org', paths = ['/x'] }]", "allow = [{ host = 'a.org' }]");
    check(
        delegated(parent, child),
        &[
            ("a.org 443 8.8.8.8 GET /y", "Read"),
            ("a.org 443 8.8.8.8 GET /y/../x", "ambiguous_path"),
            ("a.org 443 8.8.8.8 GET /y overridden", "ambiguous_request"),
        ],
    );
    assert!(!grant(parent).is_widened_by(&grant(child)));
}

#[test]
fn a_name_from_under_a_wildcard_carries_no_data_out() {
    let parent = "allow = [{ host = '*.org' }, { host = 'a.org' }]\nhistory = [{ after = 'private', reads = true, then = 'deny' }]";
    let asked = "allow = [{ host = 'a.org' }, { host = 'data.b.org' }]";
    let child = delegated(parent, asked);
    check(child.clone(), &[("lookup data.b.org", "Read")]);
    for grant in [child.narrow_to(grant(asked)).unwrap(), child] {
        check(
            Setting::from(grant).after("private"),
            &[("lookup a.org", "Read"), ("lookup data.b.org", "history_forbids")],
        );
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    for (parent, child) in [
        ("allow = [{ host = 'a.org' }]", "allow = [{ host = 'a.org', effect = 'read' }]"),
        ("allow = [{ host = 'a.org' }]", "allow = [{ host = 'a.org', meter = true }]"),
        ("require = [{ host = 'a.org', approval = true }]", "allow = [{ host = 'a.org', approval = true }]"),
        ("allow = [{ tool = 'fs.read' }]", "allow = [{ tool = 'fs.*' }]"),
        ("allow = [{ tool = '*', args.p.under = '/a/b' }]", "allow = [{ tool = '*', args.p.under = '/a' }]"),
        ("allow = [{ tool = '*', args.p.like = 'a*b' }]", "allow = [{ tool = '*', args.p.like = 'a*' }]"),
        ("allow = [{ tool = '*', args.n.max = 5 }]", "allow = [{ tool = '*', args.n.max = 6 }]"),
        ("allow = [{ tool = '*', args.n.max = 5 }]", "allow = [{ tool = '*', args.n.min = 6 }]"),
        ("budget.usd = '1'", "budget.usd = '1.01'"),
    ] {
        assert!(grant(parent).narrow_to(grant(child)).is_err(), "{child}");
    }
}

#[test]
fn to_ease_the_terms_widens() {
    let easy = "allow = [{ host = 'a.org' }, { tool = '*' }]";
    for strict in [
        "allow = [{ host = 'a.org', approval = true }, { tool = '*' }]".to_owned(),
        "allow = [{ host = 'a.org' }, { tool = '*', marks = ['private'] }]".to_owned(),
        format!("{easy}\nrequire = [{{ host = 'a.org', meter = true }}]"),
        format!("{easy}\nhistory = [{{ after = 'private', then = 'defer' }}]"),
        format!("{easy}\nbudget.requests = 1"),
        format!("{easy}\nexpires = '1h'"),
    ] {
        assert!(grant(&strict).is_widened_by(&grant(easy)), "{strict}");
        assert!(!grant(easy).is_widened_by(&grant(&strict)), "{strict}");
    }
}

#[test]
fn a_grant_that_is_cut_down_keeps_what_both_allow() {
    let own = grant("allow = [{ host = '*.org' }, { host = 'a.com' }, { tool = 'fs.*' }]");
    let bound =
        grant("allow = [{ host = 'a.org', marks = ['private'] }, { tool = 'fs.read' }, { tool = 'mail.*' }]");
    check(
        own.within(&bound),
        &[
            ("a.org 443 8.8.8.8 GET /", "Read +private"),
            ("b.org 443 8.8.8.8 GET /", "host_not_granted"),
            ("a.com 443 8.8.8.8 GET /", "host_not_granted"),
            ("tool fs.read {}", "Irreversible"),
            ("tool fs.delete {}", "tool_not_granted"),
            ("tool mail.send {}", "tool_not_granted"),
        ],
    );
    assert!(own.within(&Grant::default()).allows_nothing());

    let bound = grant("allow = [{ host = 'public' }, { host = '9.9.9.0/24', approval = true }]");
    let cut = bound.cut_to(grant("allow = [{ host = 'a.org' }]")).unwrap();
    check(cut, &[("a.org 443 9.9.9.9 GET /", "defer approval_required")]);
}

#[test]
fn an_expiry_is_stored_as_it_is_held() {
    let held = Grant::default().ending_by(Some(now() + Duration::from_nanos(1_234_567)));
    assert_eq!(serde_json::from_str::<Grant>(&serde_json::to_string(&held).unwrap()).unwrap(), held);
}
