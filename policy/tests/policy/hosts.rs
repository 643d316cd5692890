//! What a grant alone decides about hosts, and what makes one well formed.

use crate::{check, grant, network, now, try_grant, with_request};
use coppice_policy::{AwsKey, Denial, Grant, Host, Permit, Terms};
use std::time::Duration;

fn decide(grant: &Grant, request: &str) -> Result<Permit, &'static str> {
    with_request(request, |request| grant.decide(&network(), request, now())).map_err(Denial::code)
}

#[test]
fn with_no_grant_nothing_leaves() {
    check("", &[("example.org 443 8.8.8.8", "host_not_granted")]);
    assert!(Grant::default().decide_lookup("example.org", now()).is_err());
}

#[test]
fn hosts_and_ports() {
    let text = r#"
        allow = [{ host = "*.Example.org" }, { host = "8.8.4.0/24", ports = [22], effect = "read" }]
        deny = [{ host = "uploads.example.org" }, { host = "9.9.9.0/24" }]"#;
    check(
        text,
        &[
            ("a.b.EXAMPLE.org. 443 8.8.8.8", "Irreversible"),
            ("example.org 443 8.8.8.8", "host_not_granted"),
            ("badexample.org 443 8.8.8.8", "host_not_granted"),
            ("a.example.org 22 8.8.4.4", "port_not_granted"),
            ("uploads.example.org 443 8.8.8.8", "denied_by_rule"),
            ("a.example.org 443 9.9.9.9", "denied_by_rule"),
            ("8.8.4.4 22 8.8.4.4", "Read"),
            ("8.8.4.4=uploads.example.org 22 8.8.4.4", "denied_by_rule"),
            ("8.8.8.8=a.example.org 443 8.8.8.8", "host_not_granted"),
            ("::ffff:8.8.4.4 22 ::ffff:8.8.4.4", "Read"),
        ],
    );
    assert!(grant(text).decide_lookup("a.example.org", now()).is_ok());
    assert!(grant(text).decide_lookup("uploads.example.org", now()).is_err());
}

#[test]
fn private_addresses_need_the_operator_and_a_grant_that_names_them() {
    let closed = "0.0.0.0 10.2.0.1 100.64.0.1 169.254.169.254 172.16.0.1 192.168.1.1 198.18.0.1 224.0.0.1 255.255.255.255 \
                  :: ::1 ::ffff:169.254.169.254 ::ffff:a9fe:a9fe 0:0:0:0:0:FFFF:0A02:0001 ::ffff:0:a9fe:a9fe 2001::a9fe:a9fe fec0::1 ff02::1 \
                  0.1.2.3 100.100.100.200 192.0.0.192 168.63.129.16 ::a9fe:a9fe 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe:: fd00:ec2::254 fe80::1 10.1.0.1";
    for address in closed.split(' ') {
        check(
            r#"allow = [{ host = "a.org" }, { host = "public" }]"#,
            &[(&format!("a.org 443 {address}"), "address_closed")],
        );
    }
    check(
        r#"allow = [{ host = "a.org" }, { host = "public" }]"#,
        &[
            ("a.org 443 10.1.0.2", "Irreversible"),
            ("a.org 443 127.0.0.1", "Irreversible"),
            ("a.org 80 127.0.0.1", "address_closed"),
            ("b.org 443 10.1.0.2", "address_closed"),
            ("b.org 443 2606:4700::1", "Irreversible"),
        ],
    );
    let permit =
        decide(&grant(r#"allow = [{ host = "public" }]"#), "b.org 443 10.1.0.2,8.8.8.8,169.254.169.254")
            .unwrap();
    assert_eq!(permit.addresses(), ["8.8.8.8:443".parse().unwrap()]);
    for disguised in [
        "2130706433",
        "0x7f000001",
        "127.1",
        "0177.0.0.1",
        "127.0.0.1.",
        "0XA9FEA9FE",
        "169.254.43518",
        "fe80::1%lo",
        "[a.org]",
        "１２７.０.０.１",
        "a b",
        "",
    ] {
        assert!(disguised.parse::<Host>().is_err(), "{disguised}");
    }
}

#[test]
fn methods_paths_and_secrets() {
    let text = r#"
        allow = [
            { host = "g.org", methods = ["get"], paths = ["/repos/acme/**", "/users/*"], secret = "t" },
            { host = "g.org", methods = ["POST"], paths = ["/repos/acme/api/pulls"], effect = "compensatable" },
        ]
        deny = [{ host = "g.org", paths = ["/repos/acme/vault/**"] }]"#;
    check(
        text,
        &[
            ("g.org 443 8.8.8.8 GET /repos/acme/api/x", "Read t"),
            ("g.org 443 8.8.8.8 GET /repos/acme/@scope%2fpackage", "Read t"),
            ("g.org 443 8.8.8.8 GET /users/ann", "Read t"),
            ("g.org 443 8.8.8.8 POST /repos/acme/api/pulls", "Compensatable"),
            ("g.org 443 8.8.8.8 DELETE /repos/acme/api", "request_not_granted"),
            ("g.org 443 8.8.8.8 GET /repos/acmeco", "request_not_granted"),
            ("g.org 443 8.8.8.8 GET /users/ann%2fkeys", "request_not_granted"),
            ("g.org 443 8.8.8.8 GET /repos/acme/../other", "ambiguous_path"),
            ("g.org 443 8.8.8.8 GET /repos/acme/%2e%2e%2fother", "ambiguous_path"),
            ("g.org 443 8.8.8.8 GET /repos/acme/..;/other", "ambiguous_path"),
            ("g.org 443 8.8.8.8 GET /repos/acme/%252e%252e/other", "ambiguous_path"),
            ("g.org 443 8.8.8.8 GET /repos/acme//%76ault;x/key", "denied_by_rule"),
            ("g.org 443 8.8.8.8 GET /repos/acme/VAULT/key", "denied_by_rule"),
            ("g.org 443 8.8.8.8 GET /repos/acme/vault%3f", "denied_by_rule"),
            ("g.org 443 8.8.8.8 GET /repos/ACME/api", "request_not_granted"),
            ("g.org 443 8.8.8.8 GET /repos/acme/%c0%ae%c0%ae/other", "ambiguous_path"),
            ("g.org 443 8.8.8.8 GET /repos/acme/%u002e%u002e/other", "ambiguous_path"),
            ("g.org 443 8.8.8.8 GET /repos/acme/caf%C3%A9", "Read t"),
            ("g.org 443 8.8.8.8 GET /repos/acme/api overridden", "ambiguous_request"),
            ("g.org 443 8.8.8.8 GET /repos/acme/api upgrade", "Irreversible t"),
            ("g.org 443 8.8.8.8", "denied_by_rule"),
        ],
    );
}

#[test]
fn ranges_of_both_families_and_names_left_to_a_proxy() {
    let text = r#"
        allow = [{ host = "2606:4700::/32" }, { host = "*.org" }]
        deny = [{ host = "::ffff:9.9.9.0/120" }, { host = "2606:4700:1::/48" }, { host = "b.org" }]"#;
    check(
        text,
        &[
            ("[2606:4700::1] 443 2606:4700::1", "Irreversible"),
            ("a.org 443 2606:4700:1::1", "denied_by_rule"),
            ("a.org 443 9.9.9.9", "denied_by_rule"),
            ("a.org 443 proxy", "Irreversible"),
            ("a.org 22 proxy", "port_not_granted"),
            ("b.org 443 proxy", "denied_by_rule"),
        ],
    );
}

#[test]
fn a_secret_goes_only_to_its_hosts_and_only_over_tls_unless_its_owner_says_otherwise() {
    let terms = |allow_plaintext| Terms { hosts: vec!["*.a.org".parse().unwrap()], allow_plaintext };
    let [own, other] = ["x.a.org", "b.org"].map(|host| host.parse().unwrap());
    assert_eq!(terms(false).check(&own, &own, true), Ok(()));
    assert_eq!(terms(true).check(&own, &own, false), Ok(()));
    assert_eq!(terms(false).check(&own, &own, false), Err(Denial::SecretNeedsTls));
    assert_eq!(terms(true).check(&own, &other, true), Err(Denial::SecretHostMismatch));
    assert_eq!(terms(true).check(&other, &own, true), Err(Denial::SecretHostMismatch));
}

#[test]
fn an_aws_key_is_read_as_people_keep_it() {
    for text in [
        "ID:se/cret:to==",
        "ID\r\nse/cret\r\nto==\r\n",
        "[default]\r\n# aws_access_key_id = OLD\r\naws_access_key_id = ID\r\naws_secret_access_key=se/cret\r\naws_session_token = to==\r\nregion = x",
        "export AWS_SESSION_TOKEN='to=='\nexport AWS_ACCESS_KEY_ID=\"ID\"\nexport AWS_SECRET_ACCESS_KEY=se/cret",
        r#"{"Version": 1, "AccessKeyId": "ID", "SecretAccessKey": "se/cret", "SessionToken": "to=="}"#,
        r#"{"Credentials":{"AccessKeyId":"ID","SecretAccessKey":"se/cret","SessionToken":"to=="}}"#,
    ] {
        let key = AwsKey::parse(text).expect(text);
        assert_eq!((key.id, key.secret, key.session_token), ("ID", "se/cret", Some("to==")), "{text}");
    }
    for text in [
        "secret",
        "a:b:c:d",
        "aws_secret_access_key=a\naws_session_token=b",
        "aws_access_key_id=a\naws_access_key_id=b",
    ] {
        assert!(AwsKey::parse(text).is_err(), "{text}");
    }
}

#[test]
fn limits_only_fall_and_a_widening_is_known_as_one() {
    let parent = grant("allow = [{ host = '*.org' }]\ndeny = [{ host = 'b.org' }]\nlimits.connections = 8");
    assert_eq!(
        parent.narrow_to(grant("limits.bytes_per_second = 5")).unwrap().limits.connections,
        parent.limits.connections
    );
    assert!(parent.narrow_to(grant("limits.connections = 9")).is_err());
    for (next, widens) in [
        ("", false),
        ("allow = [{ host = 'a.org' }]\ndeny = [{ host = 'b.org' }]\nlimits.connections = 4", false),
        ("allow = [{ host = 'a.com' }]\ndeny = [{ host = 'b.org' }]\nlimits.connections = 8", true),
        ("allow = [{ host = '*.org' }]\nlimits.connections = 8", true),
        ("allow = [{ host = '*.org' }]\ndeny = [{ host = 'b.org' }]", true),
    ] {
        assert_eq!(parent.is_widened_by(&grant(next)), widens, "{next}");
    }
}

#[test]
fn a_grant_stops_at_its_expiry() {
    let grant = grant("expires = '2h'\nallow = [{ host = 'a.org' }]");
    assert!(grant.decide_lookup("a.org", now() + Duration::from_secs(7199)).is_ok());
    assert!(grant.decide_lookup("a.org", now() + Duration::from_secs(7200)).is_err());
    assert!(grant.narrow_to(self::grant("expires = '3h'")).is_err());
    assert_eq!(grant.narrow_to(Grant::default()).unwrap().expires, grant.expires);
}

#[test]
fn malformed_grants_name_their_fault() {
    for (text, expected) in [
        ("allow = [{ host = 'https://a.org/' }]", "give no scheme or path"),
        ("allow = [{ host = '*' }]", "public for any public host"),
        ("allow = [{ host = 'a.org', ports = [] }]", "leave the key out"),
        ("allow = [{ host = 'a.org', ports = [0] }]", "nonzero"),
        ("allow = [{ host = 'a.org', paths = ['/a*'] }]", "whole segment"),
        ("deny = [{ host = 'a.org', methods = ['DELTE'] }]", "not an HTTP method"),
        ("limits.connections = 0", "nonzero"),
        ("allow = [{ host = 'a.org', aproval = true }]", "unknown field `aproval`"),
        ("allow = [{ host = 'a.org', tool = 'fs.*' }]", "and not both"),
        ("allow = [{ host = 'a.org', marks = ['Private'] }]", "lower-case letters"),
        ("allow = [{ host = 'a.org', args.n.min = 1 }]", "only an entry for a tool"),
        ("allow = [{ tool = 'fs.*', ports = [22] }]", "takes only args"),
        ("allow = [{ tool = 'fs' }]", "SERVER.TOOL"),
        ("allow = [{ tool = 'fs.*', args.path = {} }]", "needs one of"),
        ("allow = [{ tool = 'fs.*', args.path.under = '/var/*' }]", "no wildcard"),
        ("allow = [{ tool = 'fs.*', args.n = { min = 2, max = 1 } }]", "at most its `max`"),
        ("deny = [{ tool = 'fs.*', approval = true }]", "a deny entry cannot"),
        ("require = [{ host = 'a.org', secret = 't' }]", "cannot have a secret"),
        ("approval_timeout = '31d'", "is not a duration"),
        ("deny = [{ host = 'a.org', secret = 't' }]", "cannot have a secret"),
        (
            "allow = [{ host = '*.org', secret = 'a' }, { host = 'a.org', paths = ['/x'], secret = 'b' }]",
            "two secrets",
        ),
        ("expires = '2020-01-01T00:00:00Z'", "already expired"),
    ] {
        let error = try_grant(text).unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn an_exception_leaves_other_entries_alone() {
    let text =
        r#"allow = [{ host = "public", all_ports = true, except = ["8.8.0.0/16"] }, { host = "a.org" }]"#;
    check(
        text,
        &[
            ("9.9.9.9 5432 9.9.9.9", "Irreversible"),
            ("8.8.8.8 443 8.8.8.8", "denied_by_rule"),
            ("b.org 443 ::ffff:8.8.8.8", "denied_by_rule"),
            ("b.org 443 proxy", "denied_by_rule"),
            ("a.org 443 8.8.8.8", "Irreversible"),
            ("a.org 22 8.8.8.8", "denied_by_rule"),
            ("b.org 22 169.254.169.254", "address_closed"),
        ],
    );
    let child = grant(text).narrow_to(grant(r#"allow = [{ host = "b.org", ports = [22] }]"#)).unwrap();
    assert_eq!(decide(&child, "b.org 22 8.8.8.8"), Err("denied_by_rule"));
    assert!(grant(r#"allow = [{ host = "public" }]"#).narrow_to(grant(text)).is_err());
    assert!(try_grant(r#"allow = [{ host = "public", except = ["a.org"] }]"#).is_err());
}

#[test]
fn the_most_specific_header_rule_applies_and_allows_nothing() {
    let rules = r#"headers = [{ host = "*.org", set = { A = "wide" } }, { host = "x.a.org", set = { A = "exact" } },
        { host = "*.a.org", set = { A = "${secret:one} ${secret:two}" } }]"#;
    check(rules, &[("x.a.org 443 8.8.8.8 GET /", "host_not_granted")]);
    let open = grant(&format!("allow = [{{ host = 'public' }}]\n{rules}"));
    let set = |host| Some(decide(&open, &format!("{host} 8.8.8.8 GET /")).unwrap().headers?.set["A"].clone());
    assert_eq!(["x.a.org 443", "a.org 443"].map(|host| set(host).unwrap()), ["exact", "wide"]);
    assert_eq!(["x.a.org 80", "a.com 443"].map(set), [None, None]);
    let filled = coppice_policy::HeaderRule::fill(&set("y.z.a.org 443").unwrap(), |_| "${secret:x}");
    assert_eq!(filled, "${secret:x} ${secret:x}");

    assert!(open.narrow_to(grant(r#"headers = [{ host = "*.org", set = { A = "wide" } }]"#)).is_err());
    assert!(open.narrow_to(grant(r#"headers = [{ host = "x.a.org", set = { A = "exact" } }]"#)).is_ok());
    for bad in [r#""public""#, r#""a.org", set = { Host = "b" }"#, r#""a.org", set = { A = "1\r\nB: 2" }"#] {
        assert!(try_grant(&format!("headers = [{{ host = {bad} }}]")).is_err(), "{bad}");
    }
}

#[test]
fn a_cut_grant_allows_only_what_both_do() {
    let bound =
        grant(r#"allow = [{ host = "*.a.org", methods = ["GET"] }, { host = "8.8.0.0/16", ports = [22] }]"#);
    let cut = |asked: &str| bound.cut_to(grant(&format!("allow = [{asked}]")));
    let open = cut(r#"{ host = "public", all_ports = true, except = ["8.8.8.0/24"] }"#).unwrap();
    assert!(
        decide(&open, "x.a.org 443 9.9.9.9 GET /").is_ok() && decide(&open, "8.8.4.4 22 8.8.4.4").is_ok()
    );
    for request in
        ["x.a.org 443 9.9.9.9 PUT /", "b.org 443 9.9.9.9", "8.8.8.8 22 8.8.8.8", "8.8.4.4 23 8.8.4.4"]
    {
        assert!(decide(&open, request).is_err(), "{request}");
    }
    assert_eq!(
        decide(&cut(r#"{ host = "x.a.org" }"#).unwrap(), "y.a.org 443 9.9.9.9 GET /"),
        Err("host_not_granted")
    );
    assert!(cut(r#"{ host = "b.org" }"#).is_err());
    let rule = |host| grant(&format!("headers = [{{ host = '{host}' }}]"));
    assert_eq!(["x.a.org", "*.org"].map(|host| rule("*.a.org").cut_to(rule(host)).is_ok()), [false, true]);
}

#[test]
fn demands_hold_for_any_reading_of_a_request() {
    let text = r#"
        allow = [{ host = "*.org", ports = [443, 22] }, { host = "8.8.0.0/16" }, { host = "m.org", meter = true }]
        require = [
            { host = "a.org", paths = ["/book"], approval = true },
            { host = "crm.org", marks = ["private"] },
            { host = "9.9.9.0/24", all_ports = true, approval = true },
            { host = "a.com", approval = true },
        ]"#;
    check(
        text,
        &[
            ("a.org 443 8.8.8.8 GET /search", "Read"),
            ("a.org 443 8.8.8.8 POST /book", "defer approval_required"),
            ("a.org 443 8.8.8.8 POST //BOOK;x", "defer approval_required"),
            ("a.org 443 8.8.8.8 POST /x/../book", "ambiguous_path"),
            ("a.org 443 8.8.8.8 GET /book upgrade", "cannot_defer"),
            ("a.org 443 8.8.8.8", "cannot_defer"),
            ("a.org 22 8.8.8.8 POST /book", "defer approval_required"),
            ("b.org 443 9.9.9.9 GET /", "defer approval_required"),
            ("b.org 22 9.9.9.9", "cannot_defer"),
            ("crm.org 443 8.8.8.8 GET /", "Read +private"),
            ("8.8.8.8=crm.org 443 8.8.8.8 GET /", "Read +private"),
            ("m.org 443 8.8.8.8 GET /", "Read metered"),
            ("a.com 443 8.8.8.8 GET /", "host_not_granted"),
        ],
    );
}

#[test]
fn a_grant_knows_whether_it_could_have_tls_opened() {
    for (text, expected) in [
        ("allow = [{ host = 'a.org' }]\ndeny = [{ host = 'b.org' }]", false),
        ("allow = [{ host = 'a.org', methods = ['GET'] }]", true),
        ("allow = [{ host = 'a.org', approval = true }]", true),
        ("allow = [{ host = 'a.org', marks = ['private'] }]", true),
        ("allow = [{ host = 'a.org', meter = true }]", true),
        ("require = [{ host = 'a.org', approval = true }]", true),
        ("history = [{ after = 'private', then = 'deny' }]", true),
        ("budget.tokens = 1", true),
    ] {
        assert_eq!(grant(text).may_inspect(), expected, "{text}");
    }
}
