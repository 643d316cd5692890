//! Bounds on a tool's arguments, and the terms that it is registered on.

use crate::{Setting, check};
use coppice_policy::{Schema, ToolTerms};
use serde_json::{Value, json};

const DELETE: &str = "allow = [{ tool = 'fs.delete', args.path.under = '/var/log/build/' }]";
const ALL: &str = "allow = [{ tool = '*' }]";

#[test]
fn a_path_must_be_under_its_folder_however_it_is_read() {
    check(
        DELETE,
        &[
            (r#"tool fs.delete {"path": "/var/log/build/a.log"}"#, "Irreversible"),
            (r#"tool fs.delete {"path": "/var/log/build/*.log"}"#, "Irreversible"),
            (r#"tool fs.delete {"path": "/var//log/./build"}"#, "Irreversible"),
            (r#"tool fs.delete {"path": ["/var/log/build/a", "/var/log/build/b"]}"#, "Irreversible"),
            (r#"tool fs.delete {"path": "/var/log/*"}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": "/var/log/build/../x"}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": "/var/log/build/.*/x"}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": "/var/log/build/{..,a}/x"}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": "/var/log/build/..\\x"}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": "/var/log/builder"}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": "/var/log/BUILD/a"}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": "var/log/build/a"}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": ["/var/log/build/a", "/etc"]}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": []}"#, "out_of_scope"),
            (r#"tool fs.delete {"path": 1}"#, "out_of_scope"),
            ("tool fs.delete {}", "out_of_scope"),
            (r#"tool fs.read {"path": "/var/log/build/a"}"#, "tool_not_granted"),
        ],
    );
}

#[test]
fn texts_and_numbers() {
    let text = r#"allow = [
        { tool = "a.like", args.x.like = "*@*.example" },
        { tool = "a.choice", args.x.one_of = ["yes", "7", "true"] },
        { tool = "a.number", args.x = { min = 1, max = 2.5 } },
        { tool = "a.short", args.x.max_length = 2 },
    ]"#;
    check(
        text,
        &[
            (r#"tool a.like {"x": "ann@a.example"}"#, "Irreversible"),
            (r#"tool a.like {"x": "ann@a.example.org"}"#, "out_of_scope"),
            (r#"tool a.like {"x": "ann@a.EXAMPLE"}"#, "out_of_scope"),
            (r#"tool a.choice {"x": ["yes", 7, true]}"#, "Irreversible"),
            (r#"tool a.choice {"x": "YES"}"#, "out_of_scope"),
            (r#"tool a.number {"x": [1, 2.5]}"#, "Irreversible"),
            (r#"tool a.number {"x": 0.5}"#, "out_of_bounds"),
            (r#"tool a.number {"x": 3}"#, "out_of_bounds"),
            (r#"tool a.number {"x": "2"}"#, "out_of_bounds"),
            (r#"tool a.short {"x": "éé"}"#, "Irreversible"),
            (r#"tool a.short {"x": "abc"}"#, "out_of_bounds"),
        ],
    );
}

#[test]
fn a_denial_or_demand_applies_if_any_item_could_fit() {
    let text = r#"
        allow = [{ tool = "*" }]
        deny = [{ tool = "fs.*", args.path.under = "/etc/ssl" }, { tool = "mail.send", args.to.like = "*@rival.example" }]
        require = [{ tool = "shop.pay", args.sum.min = 100, approval = true }]"#;
    check(
        text,
        &[
            (r#"tool fs.delete {"path": "/etc/hosts"}"#, "Irreversible"),
            (r#"tool fs.delete {"path": ["/tmp/a", "/etc/ssl/a"]}"#, "denied_by_rule"),
            (r#"tool fs.delete {"path": "/etc"}"#, "denied_by_rule"),
            (r#"tool fs.delete {"path": "/ETC/s*/a"}"#, "denied_by_rule"),
            (r#"tool fs.delete {"path": "/**/key.pem"}"#, "denied_by_rule"),
            (r#"tool fs.delete {"path": "/tmp/../etc/ssl"}"#, "denied_by_rule"),
            (r#"tool fs.delete {"path": "ssl"}"#, "denied_by_rule"),
            (r#"tool mail.send {"to": "ann@friend.example"}"#, "Irreversible"),
            (r#"tool mail.send {"to": "bob@RIVAL.example"}"#, "denied_by_rule"),
            (r#"tool mail.send {"to": [["bob@rival.example"]]}"#, "denied_by_rule"),
            (r#"tool shop.pay {"sum": 99}"#, "Irreversible"),
            (r#"tool shop.pay {"sum": 100}"#, "defer approval_required"),
            (r#"tool shop.pay {"sum": "100"}"#, "defer approval_required"),
        ],
    );
}

#[test]
fn a_tools_terms_hold_whatever_the_grant_says() {
    let terms = r#"
        normalize = { city = "trim", code = "lowercase" }
        args = { nights = { min = 1, max = 14 }, city.one_of = ["Oslo"], code.like = "x*" }
        marks = ["customer"]
        compensation = { tool = "cancel" }"#;
    check(
        Setting::from("allow = [{ tool = '*', effect = 'read' }]").with_terms(terms),
        &[
            (r#"tool a.book {"nights": 2, "city": " Oslo ", "code": "X1"}"#, "Compensatable +customer"),
            (r#"tool a.book {"nights": 15, "city": "Oslo", "code": "x"}"#, "out_of_bounds"),
            (r#"tool a.book {"nights": 2, "city": "Rome", "code": "x"}"#, "out_of_scope"),
            (r#"tool a.book {"nights": "2", "city": "Oslo", "code": "x"}"#, "invalid_arguments"),
        ],
    );
    check(Setting::from(ALL).with_terms("approval = true"), &[("tool a.b {}", "defer approval_required")]);
    check(Setting::from(ALL).with_terms("approval = true").approved(), &[("tool a.b {}", "Irreversible")]);
    check(
        Setting::from("allow = [{ tool = 'a.*' }, { tool = 'a.b', effect = 'idempotent' }]")
            .with_terms("effect = 'read'"),
        &[("tool a.a {}", "Read"), ("tool a.b {}", "Idempotent")],
    );
    check(
        Setting::from(DELETE).with_terms("normalize.path = 'path'"),
        &[
            (r#"tool fs.delete {"path": "/var/log/build/a/../b"}"#, "Irreversible"),
            (r#"tool fs.delete {"path": "/var/log/build/../x"}"#, "out_of_scope"),
        ],
    );
}

#[test]
fn conditions_and_compensations_read_what_is_known() {
    let text = r#"
        after = [{ expect = { "/json/state" = { one_of = ["confirmed"] } } }]
        compensation = { tool = "cancel", args = { ids = ["${/json/id}"], why = "undo" } }"#;
    let terms: ToolTerms = toml::from_str(text).unwrap();
    let (good, bad) = (json!({ "json": { "state": "confirmed", "id": 7 } }), json!({ "json": {} }));
    assert_eq!(terms.after[0].judge(&good), Ok(()));
    assert!(terms.after[0].judge(&bad).unwrap_err().contains("/json/state"));
    let undo = terms.compensation.unwrap();
    assert_eq!(undo.arguments(&good).map(Value::Object), Some(json!({ "ids": [7], "why": "undo" })));
    assert_eq!(undo.arguments(&bad), None);
}

#[test]
fn malformed_terms_name_their_fault() {
    for (text, expected) in [
        ("rate = '0/1m'", "is not a rate"),
        ("before = [{ expect = {} }]", "needs a `call`"),
        ("after = [{ expect.state.min = 1 }]", "JSON pointers"),
        ("args.path.under = 'logs'", "an absolute path"),
        ("marks = ['']", "the label"),
    ] {
        let error = match toml::from_str::<ToolTerms>(text) {
            Ok(terms) => terms.check().unwrap_err().to_string(),
            Err(error) => error.to_string(),
        };
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_schema_cannot_refer_to_a_file() {
    let file = format!("{}/schema.json", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&file, "{}").unwrap();
    assert!(Schema::compile(json!({ "$ref": format!("file://{file}") })).is_err());
    assert!(Schema::compile(json!({ "$ref": "#/$defs/a", "$defs": { "a": {} } })).is_ok());
}
