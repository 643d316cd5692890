//! What a caller has read, and whether its branch is real.

use crate::{Setting, check};
use coppice_policy::Branch;

const OPEN: &str = "allow = [{ host = '*.org', ports = [443, 22] }, { host = 'crm.org' }, { tool = '*' }]";

fn with_rules(rules: &str) -> Setting {
    Setting::from(format!("{OPEN}\nhistory = [{rules}]").as_str())
}

#[test]
fn a_label_wakes_its_rules() {
    let rules = "{ after = 'private', host = 'public', except = ['crm.org'], then = 'deny' }, \
                 { after = 'private', tool = 'mail.*', then = 'defer' }";
    check(with_rules(rules).after("other"), &[("a.org 443 8.8.8.8 POST /", "Irreversible")]);
    check(
        with_rules(rules).after("private"),
        &[
            ("a.org 443 8.8.8.8 POST /", "history_forbids"),
            ("a.org 443 proxy POST /", "history_forbids"),
            ("a.org 443 10.1.0.2,8.8.8.8 POST /", "history_forbids"),
            ("a.org 443 8.8.8.8 GET / upgrade", "history_forbids"),
            ("a.org 443 8.8.8.8 GET / overridden", "history_forbids"),
            ("a.org 22 8.8.8.8", "history_forbids"),
            ("a.org 443 8.8.8.8", "request_not_granted"),
            ("a.org 443 8.8.8.8 GET /", "Read"),
            ("a.org 443 10.1.0.2 POST /", "Irreversible"),
            ("crm.org 443 8.8.8.8 POST /", "Irreversible"),
            ("lookup a.org", "Read"),
            ("tool mail.send {}", "defer history_defers"),
            ("tool fs.delete {}", "Irreversible"),
        ],
    );
    check(
        with_rules(rules).after("private").approved(),
        &[("tool mail.send {}", "Irreversible"), ("a.org 443 8.8.8.8 POST /", "history_forbids")],
    );
}

#[test]
fn a_rule_about_reads_also_stops_look_ups_under_a_wildcard() {
    check(
        with_rules("{ after = 'private', reads = true, then = 'defer' }, { after = 'private', host = 'b.org', then = 'deny' }")
            .after("private"),
        &[
            ("crm.org 443 8.8.8.8 GET /", "defer history_defers"),
            ("b.org 443 8.8.8.8 POST /", "history_forbids"),
            ("tool fs.read {}", "defer history_defers"),
            ("lookup crm.org", "Read"),
            ("lookup data.a.org", "history_forbids"),
        ],
    );
}

#[test]
fn to_except_public_hosts_spares_no_private_one() {
    check(
        with_rules("{ after = 'web', except = ['public'], then = 'deny' }").after("web"),
        &[("a.org 443 8.8.8.8 POST /", "Irreversible"), ("a.org 443 10.1.0.2 POST /", "history_forbids")],
    );
}

#[test]
fn a_branch_may_only_read() {
    for (branch, write, connection) in [
        (Branch::Real, "Irreversible", "Irreversible"),
        (Branch::Speculative, "defer speculative_branch", "cannot_defer"),
        (Branch::Abandoned, "branch_abandoned", "branch_abandoned"),
    ] {
        let cases = [
            ("a.org 443 8.8.8.8 GET /", "Read"),
            ("a.org 443 8.8.8.8 POST /", write),
            ("a.org 443 8.8.8.8 GET / overridden", write),
            ("tool fs.delete {}", write),
            ("a.org 443 8.8.8.8 GET / upgrade", connection),
            ("a.org 22 8.8.8.8", connection),
        ];
        check(Setting::from(OPEN).on(branch), &cases);
        check(Setting::from(OPEN).on(branch).approved(), &cases);
    }
    assert_eq!(["committed", "unheard-of"].map(Branch::named), [Branch::Real, Branch::Abandoned]);
}

#[test]
fn a_held_call_that_needs_an_approval_waits_for_both() {
    let setting = || Setting::from("allow = [{ tool = '*', approval = true }]").on(Branch::Speculative);
    check(setting(), &[("tool a.b {}", "defer approval_required")]);
    check(setting().approved(), &[("tool a.b {}", "defer speculative_branch")]);
    check(setting().approved().on(Branch::Real), &[("tool a.b {}", "Irreversible")]);
}
