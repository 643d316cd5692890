import hashlib
import json
import os

from conftest import coppice, sh
from e2b import ALL_TRAFFIC

PUBLIC = os.environ["PUBLIC_ADDRESS"]


def reaches(sandbox, url):
    return sh(sandbox, f"curl -s {url} || :") == "hello"


def test_the_internet_is_open_by_default_and_audited(sandbox):
    assert reaches(sandbox, f"http://{PUBLIC}:8080/open")
    assert sh(sandbox, f"head -1 < /dev/tcp/{PUBLIC}/2525") == "greetings"
    decisions = json.loads(coppice("audit", "ls", "--json", "--sandbox", sandbox.sandbox_id))["decisions"]
    assert {(it["port"], it["path"], it["verdict"]) for it in decisions if it["kind"] != "api"} == {
        (8080, "/open", "allow"),
        (2525, None, "allow"),
    }


def test_an_allow_beats_a_deny(create):
    url = f"http://{PUBLIC}:8080"
    assert not reaches(create(allow_internet_access=False), url)
    assert not reaches(create(network={"deny_out": [f"{PUBLIC}/24"]}), url)
    assert reaches(create(network={"deny_out": [f"{PUBLIC}/24"], "allow_out": [PUBLIC]}), url)
    listed = create(network={"deny_out": [ALL_TRAFFIC], "allow_out": ["api.test"]})
    assert [reaches(listed, it) for it in ("http://api.test", "http://other.test", url)] == [True, False, False]
    network = listed.get_info().network
    assert (network["allow_out"], network["deny_out"]) == (["api.test"], [ALL_TRAFFIC])


def test_header_rules_and_a_change_of_network(create):
    def rule(value):
        return [{"transform": {"headers": {"Authorization": value}}}]

    rules = {"*.test": rule("wide"), "API.test": rule("exact"), "git.test": rule("never")}
    sandbox = create(network={"deny_out": [ALL_TRAFFIC], "allow_out": ["api.test", "other.test"], "rules": rules})
    for url, seen in ("https://api.test", "exact"), ("https://other.test", "wide"), ("http://api.test", "own"):
        assert sh(sandbox, f"curl -s -H 'Authorization: own' {url}/digest") == hashlib.sha256(seen.encode()).hexdigest()
    assert not reaches(sandbox, "https://git.test")
    sandbox.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": ["git.test"]})
    assert sh(sandbox, "curl -s http://git.test/echo") == "" and not reaches(sandbox, "http://api.test")
