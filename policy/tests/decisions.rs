//! Decisions as data. Nothing here dials anything.

use coppice_policy::{AwsKey, Denial, Grant, Host, Http, Network, Permit, Request, Terms};
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

fn try_grant(text: &str) -> Result<Grant, String> {
    toml::from_str::<Grant>(text)
        .map_err(|error| error.to_string())?
        .issue(now())
        .map_err(|error| error.to_string())
}

fn grant(text: &str) -> Grant {
    try_grant(text).unwrap()
}

/// `request` is `HOST[=ALIAS] PORT ADDRESS`, then `METHOD PATH [upgrade|overridden]` for HTTP. The address `proxy` is unknown.
fn decide(grant: &Grant, request: &str) -> Result<Permit, &'static str> {
    let words: Vec<_> = request.split(' ').collect();
    let hosts: Vec<Host> = words[0].split('=').map(|host| host.parse().unwrap()).collect();
    let port = words[1].parse().unwrap();
    let addresses: Option<Vec<_>> =
        (words[2] != "proxy").then(|| words[2].split(',').map(|address| address.parse().unwrap()).collect());
    let [upgrade, overridden] = ["upgrade", "overridden"].map(|word| words.contains(&word));
    let http = words.get(3).map(|method| Http { method, path: words[4], upgrade, overridden });
    let reachable_private = vec!["10.1.0.0/16".parse().unwrap(), "127.0.0.0/8:443".parse().unwrap()];
    let network =
        Network { reachable_private, own: vec!["10.1.0.1:443".parse().unwrap()], ..Network::default() };
    grant
        .decide(
            &network,
            &Request { host: &hosts[0], alias: hosts.get(1), port, addresses: addresses.as_deref(), http },
            now(),
        )
        .map_err(|denial| denial.code())
}

fn check(text: &str, cases: &[(&str, &str)]) {
    let grant = grant(text);
    for (request, expected) in cases {
        let verdict = match decide(&grant, request) {
            Ok(permit) => format!("{:?} {}", permit.effect, permit.secret.unwrap_or_default()),
            Err(code) => code.into(),
        };
        assert_eq!(verdict.trim(), *expected, "{request}");
    }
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
        ("allow = [{ host = 'a.org', approval = true }]", "unknown field `approval`"),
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

fn any_grant() -> impl Strategy<Value = Grant> {
    let place = || {
        let host = select(&["a.org", "x.a.org", "*.a.org", "*.org", "public", "8.8.0.0/16", "8.8.8.8"]);
        let port = select(&["", "", ",ports=[443]", ",ports=[22,443]"]);
        let method = select(&["", "", ",methods=['GET']", ",methods=['GET','POST']"]);
        let path = select(&[
            "",
            "",
            ",paths=['/a/**']",
            ",paths=['/a/*']",
            ",paths=['/a/b','/a/']",
            ",paths=['/**']",
        ]);
        (host, port, method, path)
            .prop_map(|(host, port, method, path)| format!("host='{host}'{port}{method}{path}"))
    };
    let terms = select(&["", "", "", ",secret='t'", ",effect='read'", ",effect='irreversible'"]);
    let allow = (place(), terms).prop_map(|(place, terms)| format!("{{{place}{terms}}}"));
    (vec(allow, 1..3), vec(place().prop_map(|place| format!("{{{place}}}")), 0..2))
        .prop_map(|(allow, deny)| grant(&format!("allow=[{}]\ndeny=[{}]", allow.join(","), deny.join(","))))
}

proptest! {
    #![proptest_config(Config {
        cases: Config::default().cases * 8,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_narrowed_grant_allows_nothing_that_its_parent_does_not(parent in any_grant(), child in any_grant()) {
        let Ok(child) = parent.narrow_to(child) else { return Ok(()) };
        for place in ["a.org 443 8.8.8.8", "x.a.org 443 10.1.0.2", "x.a.org 22 8.8.8.8", "8.8.8.8 443 8.8.8.8"] {
            for http in ["", " GET /a", " GET /a/", " POST /a/b", " GET /a/b%2fc", " PUT /c"] {
                let request = format!("{place}{http}");
                let Ok(narrow) = decide(&child, &request) else { continue };
                let wide = decide(&parent, &request).expect(&request);
                prop_assert!(narrow.secret.is_none() || narrow.secret == wide.secret);
                prop_assert!(narrow.effect >= wide.effect);
            }
        }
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
