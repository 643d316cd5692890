import os

import pytest
from conftest import curl, serve, sh


@pytest.fixture
def by_domain(monkeypatch):
    for name in "E2B_API_URL", "E2B_SANDBOX_URL":
        monkeypatch.delenv(name)


def test_the_domain_alone_is_enough(by_domain, create):
    sandbox = create()
    sandbox.files.write("note", "over TLS")
    assert sh(sandbox, "cat note") == "over TLS"
    url = sandbox.download_url("note")
    assert url.startswith(f"https://49983-{sandbox.sandbox_id}.{os.environ['E2B_DOMAIN']}/")
    assert [curl(url, flag) for flag in ("--http2", "--http1.1")] == [(200, "2", "over TLS"), (200, "1.1", "over TLS")]
    assert sandbox.kill() and not sandbox.is_running()


def test_ports_are_public_unless_they_are_made_private(sandbox, create):
    serve(sandbox, 8000)
    host = sandbox.get_host(8000)
    assert curl(f"https://{host}")[::2] == (200, str((host, False)))
    assert curl(f"https://{sandbox.get_host(8001)}")[0] == 502

    private = create(network={"allow_public_traffic": False, "mask_request_host": "localhost:${PORT}"})
    serve(private, 8000)
    url, token = f"https://{private.get_host(8000)}", f"E2B-Traffic-Access-Token: {private.traffic_access_token}"
    assert [curl(url)[0], curl(url, "-H", token + "00")[0]] == [403, 403]
    assert curl(url, "-H", token)[::2] == (200, str(("localhost:8000", False)))
