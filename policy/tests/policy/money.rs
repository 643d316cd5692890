//! Dollars, and which calls a budget can meter.

use crate::{Setting, check, grant, try_grant};
use coppice_policy::Usd;

#[test]
fn dollars_are_exact_and_round_up() {
    for (text, micros, shown) in [
        ("0", 0, "0.00"),
        ("5", 5_000_000, "5.00"),
        ("1.1", 1_100_000, "1.10"),
        ("0.125", 125_000, "0.125"),
        ("0.0000001", 1, "0.000001"),
        ("0.0000010", 1, "0.000001"),
        ("1000000000", 1_000_000_000_000_000, "1000000000.00"),
    ] {
        assert_eq!(text.parse::<Usd>().unwrap(), Usd(micros), "{text}");
        assert_eq!(Usd(micros).to_string(), shown);
    }
    for text in
        ["", "-1", "+1", ".5", "1e3", "$5", "1,000", "1.2.3", "1000000000.0000001", "99999999999999999999"]
    {
        assert!(text.parse::<Usd>().is_err(), "{text}");
    }
    for text in ["budget.usd = '2.00'", "budget.usd = 2", "budget.usd = 2.0"] {
        assert_eq!(grant(text).budget.usd, Some(Usd(2_000_000)), "{text}");
    }
    assert!(try_grant("budget.tokens = 1_000_000_000_000_001").is_err());
}

#[test]
fn a_tool_call_needs_an_amount_that_can_be_charged() {
    check(
        Setting::from("allow = [{ tool = '*' }]").with_terms("amount = 'price'"),
        &[
            (r#"tool shop.pay {"price": 1e-7}"#, "Irreversible"),
            (r#"tool shop.pay {"price": "12.50"}"#, "Irreversible"),
            (r#"tool shop.pay {"price": -1}"#, "invalid_arguments"),
            (r#"tool shop.pay {"price": 1e30}"#, "invalid_arguments"),
            (r#"tool shop.pay {"price": [1]}"#, "invalid_arguments"),
            ("tool shop.pay {}", "invalid_arguments"),
        ],
    );
}

#[test]
fn a_model_call_is_a_read_that_is_metered() {
    check(
        "allow = [{ host = 'api.openai.com' }, { host = 'm.org', meter = true }, { host = 'a.org' }]\nbudget.tokens = 9",
        &[
            ("api.openai.com 443 8.8.8.8 POST /v1/chat/completions", "Read metered"),
            ("api.openai.com 443 8.8.8.8 POST /v1/batches", "Irreversible metered"),
            ("api.openai.com 443 8.8.8.8 POST /v1/threads/1/messages", "Irreversible metered"),
            ("api.openai.com 443 8.8.8.8 POST /v1/files;/messages", "Irreversible metered"),
            ("api.openai.com 443 8.8.8.8", "cannot_meter"),
            ("m.org 443 8.8.8.8 POST /v1/messages", "Read metered"),
            ("m.org 443 8.8.8.8", "cannot_meter"),
            ("a.org 443 8.8.8.8 POST /v1/messages", "Irreversible"),
        ],
    );
}
