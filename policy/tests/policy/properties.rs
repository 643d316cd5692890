//! What holds for any grant: authority only narrows, and the same inputs give the same decision.

use crate::{Outcome, Setting, grant, now};
use coppice_policy::{Branch, Demands, Grant, Rule, ToolRule};
use proptest::{
    collection::vec,
    sample::select,
    strategy::Strategy,
    test_runner::{Config, RngSeed, TestRunner},
};
use std::{cell::RefCell, collections::BTreeMap, time::Duration};

/// Each key of an entry is one choice from its row.
type Keys = &'static [&'static [&'static str]];

const HOST: Keys = &[
    &[
        "host='a.org'",
        "host='x.a.org'",
        "host='*.a.org'",
        "host='*.org'",
        "host='public'",
        "host='8.8.0.0/16'",
    ],
    &["", "", "", ",ports=[443]", ",ports=[22,443]", ",all_ports=true"],
    &["", "", "", ",methods=['GET']", ",methods=['GET','POST']"],
    &["", "", "", "", ",paths=['/a/**']", ",paths=['/a/*']", ",paths=['/a/b','/a/']"],
    &["", "", "", "", ",public_only=true"],
];
const HOST_TERMS: Keys = &[
    &["", "", "", "", "", ",effect='read'", ",effect='irreversible'"],
    &["", "", "", "", ",secret='t'", ",except=['9.9.9.0/24']"],
];
const HOST_DEMANDS: Keys = &[&["", "", "", "", ",meter=true", ",declared_headers=['x-a']"]];
const TOOL: Keys = &[
    &["tool='*'", "tool='fs.*'", "tool='fs.delete'", "tool='mail.send'"],
    &[
        "",
        "",
        "",
        ",args.path.under='/a'",
        ",args.path.under='/a/b'",
        ",args.path.like='/a*'",
        ",args.path.one_of=['/c']",
    ],
    &["", "", "", ",args.n.max=5", ",args.n.min=7", ",args.n={min=1,max=9}"],
];
const TOOL_TERMS: Keys = &[&["", "", "", ",effect='idempotent'", ",effect='irreversible'"]];
const DEMANDS: Keys =
    &[&["", "", "", ",approval=true"], &["", "", "", ",marks=['private']", ",marks=['web']"]];
const HISTORY: Keys = &[
    &["after='private'", "after='web'"],
    &["", ",host='public'", ",host='*.org',except=['a.org']", ",tool='fs.*'"],
    &["", ",reads=true"],
    &[",then='deny'", ",then='defer'"],
];
const SETTINGS: Keys = &[&["", "expires='1h'\n"], &["", "", "", "budget.tokens=9\n", "budget.requests=9\n"]];
const STATEMENTS: &[&str] = &[
    r#"forbid (principal, action, resource == Host::"x.a.org") when { context.method == "POST" };"#,
    r#"forbid (principal, action, resource) when { context.path like "/a/b*" };"#,
    r#"forbid (principal, action, resource) when { context.history.contains("web") && context.host == "a.org" };"#,
    r#"forbid (principal, action, resource) when { context.port == 22 && context.port * 9223372036854775807 > 0 };"#,
    r#"forbid (principal, action == Action::"http", resource) unless { context.public };"#,
    r#"@defer forbid (principal, action, resource) when { context.effect == "irreversible" };"#,
    r#"@defer forbid (principal, action, resource is Tool) when { context.numbers.hasTag("n") && context.numbers.getTag("n") > 5 };"#,
    r#"@defer forbid (principal, action, resource) when { resource == Tool::"fs.delete" };"#,
];

fn any_text(keys: &[Keys]) -> impl Strategy<Value = String> + use<> {
    let rows: Vec<_> = keys.concat().into_iter().map(|row| select(row.to_vec())).collect();
    rows.prop_map(|choices| choices.concat())
}

fn any_entries(keys: &[Keys], least: usize, most: usize) -> impl Strategy<Value = String> + use<> {
    vec(any_text(keys).prop_map(|entry| format!("{{{entry}}},")), least..=most).prop_map(|all| all.concat())
}

fn any_grant() -> impl Strategy<Value = Grant> {
    let allow = (
        any_entries(&[HOST, HOST_TERMS, HOST_DEMANDS, DEMANDS], 1, 4),
        any_entries(&[TOOL, TOOL_TERMS, DEMANDS], 1, 3),
    );
    let deny = (any_entries(&[HOST], 0, 1), any_entries(&[TOOL], 0, 1));
    let require =
        (any_entries(&[HOST, HOST_DEMANDS, DEMANDS], 0, 1), any_entries(&[TOOL, TOOL_TERMS, DEMANDS], 0, 1));
    (allow, deny, require, any_entries(&[HISTORY], 0, 1), any_text(&[SETTINGS])).prop_map(
        |(allow, deny, require, history, settings)| {
            let [allow, deny, require] = [allow, deny, require].map(|(hosts, tools)| hosts + &tools);
            grant(&format!(
                "{settings}allow=[{allow}]\ndeny=[{deny}]\nrequire=[{require}]\nhistory=[{history}]"
            ))
        },
    )
}

/// A history, a branch, whether the call is approved, and the hours that have passed.
type State = (&'static str, Branch, bool, u64);

fn any_state() -> impl Strategy<Value = State> {
    (
        select(vec!["", "private", "private web"]),
        select(vec![Branch::Real, Branch::Real, Branch::Real, Branch::Speculative, Branch::Abandoned]),
        select(vec![false, false, false, true]),
        select(vec![0_u64, 0, 0, 0, 1]),
    )
}

fn setting(grant: &Grant, (labels, branch, is_approved, hours): State) -> Setting {
    let mut setting = Setting::from(grant.clone()).after(labels).on(branch).with_terms("effect = 'read'");
    setting.mandate.is_approved = is_approved;
    setting.now = now() + Duration::from_secs(3600 * hours);
    setting
}

fn calls() -> Vec<String> {
    let mut calls = Vec::from(["a.org", "x.a.org"].map(|name| format!("lookup {name}")));
    for place in [
        "a.org 443 8.8.8.8",
        "a.org 443 9.9.9.9",
        "x.a.org 443 10.1.0.2",
        "x.a.org 22 proxy",
        "8.8.8.8=a.org 443 8.8.8.8",
    ] {
        for http in [
            "",
            " GET /a/",
            " GET /a/b%2fc",
            " GET /c/../a",
            " GET /a overridden",
            " POST /a/b",
            " POST /a/messages",
            " PUT /c",
        ] {
            calls.push(format!("{place}{http}"));
        }
    }
    for tool in ["fs.delete", "fs.read", "mail.send"] {
        for arguments in [
            "{}",
            r#"{"path":"/a/b/c","n":3}"#,
            r#"{"path":["/a/x","/a/b"],"n":8}"#,
            r#"{"path":"/c","n":"3"}"#,
        ] {
            calls.push(format!("tool {tool} {arguments}"));
        }
    }
    calls
}

/// `property` returns the outcome of each of the calls, which shows that it did not hold for want of a verdict.
fn for_all<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value, &[String]) -> Vec<Outcome>) {
    let (calls, reached) = (calls(), RefCell::new(BTreeMap::<(bool, usize), u32>::new()));
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let result = TestRunner::new(config).run(&strategy, |value| {
        let outcomes = property(value, &calls);
        for (call, outcome) in calls.iter().zip(outcomes).filter(|it| !it.0.starts_with("lookup")) {
            *reached.borrow_mut().entry((call.starts_with("tool"), outcome.strictness())).or_default() += 1;
        }
        Ok(())
    });
    result.unwrap();
    let reached = reached.into_inner();
    assert!(reached.len() == 6 && reached.values().all(|count| *count >= cases / 16), "{reached:?}");
}

/// Returns what `narrow` decided.
fn assert_within(narrow: &Grant, wide: &[&Grant], state: State, calls: &[String]) -> Vec<Outcome> {
    assert_eq!(*narrow, stored(narrow));
    let own = setting(narrow, state);
    let outcomes: Vec<_> = calls.iter().map(|call| own.decide(call)).collect();
    for wide in wide {
        assert_eq!(narrow.budget.within(wide.budget), narrow.budget);
        let setting = setting(wide, state);
        for (call, own) in calls.iter().zip(&outcomes).filter(|it| it.1.denial.is_none()) {
            let theirs = setting.decide(call);
            let (kept, asked) = (&own.demands, &theirs.demands);
            let holds = own.strictness() >= theirs.strictness()
                && own.effect >= theirs.effect
                && (own.secret.is_none() || own.secret == theirs.secret)
                && (kept.approval || !asked.approval)
                && (kept.meter || !asked.meter)
                && kept.marks.is_superset(&asked.marks)
                && kept.declared_headers.is_superset(&asked.declared_headers);
            assert!(holds, "{call}: {own:?} under {narrow:?}, but {theirs:?} under {wide:?}");
        }
    }
    outcomes
}

fn stored(grant: &Grant) -> Grant {
    serde_json::from_str(&serde_json::to_string(grant).unwrap()).unwrap()
}

/// Random grants seldom fit, so this asks for the entries that do, and for some of the parent's without their demands.
fn delegate(parent: &Grant, mut asked: Grant) -> Grant {
    let demands = Demands::default;
    asked.allow.extend(parent.allow.first().map(|rule| Rule { demands: demands(), ..rule.clone() }));
    asked.allow.extend(parent.allow.get(1).cloned());
    asked.allow_tools.extend(parent.allow_tools.first().map(|rule| ToolRule {
        effect: None,
        demands: demands(),
        ..rule.clone()
    }));
    let fits = |grant: Grant| parent.narrow_to(grant).is_ok();
    asked.allow.retain(|rule| fits(Grant { allow: vec![rule.clone()], ..Grant::default() }));
    asked.allow_tools.retain(|rule| fits(Grant { allow_tools: vec![rule.clone()], ..Grant::default() }));
    parent.narrow_to(asked).unwrap()
}

#[test]
fn a_delegated_grant_never_gets_past_its_ancestors() {
    let inputs = (any_grant(), any_grant(), any_grant(), any_state());
    for_all(512, inputs, |(parent, child, grandchild, state), calls| {
        let child = delegate(&parent, child);
        assert!(!parent.is_widened_by(&parent) && !parent.is_widened_by(&child));
        assert_within(&delegate(&child, grandchild), &[&child, &parent], state, calls);
        assert_within(&child, &[&parent], state, calls)
    });
}

#[test]
fn a_grant_that_is_cut_down_gets_past_neither() {
    for_all(512, (any_grant(), any_grant(), any_state()), |(own, bound, state), calls| {
        assert_eq!(own.within(&own).allow, own.allow);
        assert_within(&own.within(&bound), &[&own, &bound], state, calls)
    });
}

#[test]
fn a_child_follows_when_its_parent_is_cut_down() {
    let inputs = (any_grant(), any_grant(), any_grant(), any_state());
    for_all(512, inputs, |(parent, child, next, state), calls| {
        let (child, next) = (delegate(&parent, child), delegate(&parent, next));
        assert_within(&child.within(&next), &[&child, &next], state, calls)
    });
}

#[test]
fn a_decision_depends_on_nothing_but_its_inputs() {
    let inputs = (any_grant(), vec(select(STATEMENTS), 0..4), any_state());
    for_all(96, inputs, |(grant, statements, state), calls| {
        let policy = format!("permit (principal, action, resource);\n{}", statements.join("\n"));
        let (first, second) =
            (setting(&grant, state).under(&policy), setting(&stored(&grant), state).under(&policy));
        let outcomes: Vec<_> = calls.iter().map(|call| first.decide(call)).collect();
        // In the other order, so that the second policy remembers other answers.
        for (call, outcome) in calls.iter().zip(&outcomes).rev() {
            assert_eq!(first.decide(call), *outcome, "{call}");
            assert_eq!(second.decide(call), *outcome, "{call}");
        }
        outcomes
    });
}
