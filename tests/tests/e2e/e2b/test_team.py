import pytest
from conftest import coppice, sh
from e2b import ALL_TRAFFIC, SandboxException


def test_the_teams_grant_is_the_default_and_the_most(create):
    coppice("team", "set", "--e2b-allow", "api.test:80")
    assert "api.test" in coppice("team", "show")
    sandbox = create()
    assert sh(sandbox, "curl -s http://api.test") == "hello"
    assert "port_not_granted" in sh(sandbox, "curl -s http://api.test:8080")
    wider = {"deny_out": [ALL_TRAFFIC], "allow_out": ["other.test"]}
    for widen in lambda: create(network=wider), lambda: sandbox.update_network(wider):
        with pytest.raises(SandboxException, match="does not allow other.test"):
            widen()
    coppice("team", "reset")
    sandbox.update_network(wider)
    assert sh(sandbox, "curl -s http://other.test") == "hello"
