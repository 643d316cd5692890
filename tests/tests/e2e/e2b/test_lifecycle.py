import json
import os
import uuid
from datetime import timedelta

import pytest
from conftest import curl, serve, sh, until
from e2b import (
    AuthenticationException,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    Volume,
)


def rest(method, path, body=None):
    data = ["-d", json.dumps(body)] if body is not None else []
    status, _, text = curl(
        os.environ["E2B_API_URL"] + path, "-X", method, "-H", f"X-API-Key: {os.environ['E2B_API_KEY']}", *data
    )
    return status, json.loads(text or "null")


def test_lists_are_filtered_and_paged_newest_first(create):
    metadata = {"a b&c": f"{uuid.uuid4()} é=%20+"}
    ids = [create(metadata=metadata).sandbox_id for _ in range(3)]
    Sandbox.connect(ids[1]).pause()
    pages = Sandbox.list(SandboxQuery(metadata=metadata), limit=2)
    assert [it.sandbox_id for it in pages.next_items()] == [ids[2], ids[1]]
    assert [(it.sandbox_id, it.metadata) for it in pages.next_items()] == [(ids[0], metadata)]
    assert not pages.has_next
    paused = Sandbox.list(SandboxQuery(metadata=metadata, state=[SandboxState.PAUSED])).next_items()
    assert [it.sandbox_id for it in paused] == [ids[1]]


def test_connect_only_extends_and_the_timeout_kills(create):
    sandbox = create()
    end = sandbox.get_info().end_at
    Sandbox.connect(sandbox.sandbox_id, timeout=10)
    assert sandbox.get_info().end_at == end
    Sandbox.connect(sandbox.sandbox_id, timeout=3000)
    assert sandbox.get_info().end_at > end + timedelta(seconds=1000)
    sandbox.set_timeout(0)
    until(lambda: not sandbox.is_running())
    with pytest.raises(NotFoundException):
        sandbox.get_info()
    assert sandbox.kill() is False


def test_a_pause_keeps_processes_watchers_and_tokens(create):
    sandbox = create()
    command = sandbox.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
    command.disconnect()
    watcher = sandbox.files.watch_dir("/tmp")
    sandbox.pause()
    assert sandbox.get_info().state == SandboxState.PAUSED and not sandbox.is_running()
    sandbox.connect()
    attached = sandbox.commands.connect(command.pid)
    sandbox.commands.send_stdin(command.pid, "it\n")
    assert attached.wait().stdout == "got it\n"
    sandbox.files.make_dir("/tmp/later")
    assert "later" in [event.name for event in watcher.get_new_events()]


def test_it_pauses_at_its_timeout_and_traffic_resumes_it(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    serve(sandbox, 8000)
    for wake in lambda: sh(sandbox, "echo 200"), lambda: curl(f"https://{sandbox.get_host(8000)}")[0]:
        sandbox.set_timeout(1)
        until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        assert int(wake()) == 200
        assert sandbox.get_info().state == SandboxState.RUNNING


def test_a_snapshot_is_a_template_and_breaks_no_stream(create):
    sandbox = create(envs={"KEPT": "yes"})
    sandbox.files.write("/dev/shm/in-ram", "before")
    command = sandbox.commands.run("until [ -e /tmp/go ]; do sleep 0.1; done; echo on", background=True, timeout=0)
    snapshot = sandbox.create_snapshot().snapshot_id
    sh(sandbox, "echo after > /dev/shm/in-ram; touch /tmp/go")
    assert command.wait().stdout == "on\n"
    copy = create(snapshot)
    assert sh(copy, 'cat /dev/shm/in-ram; echo " $KEPT $E2B_SANDBOX_ID"') == f"before yes {copy.sandbox_id}"
    assert [it.snapshot_id for it in sandbox.list_snapshots().next_items()] == [snapshot]
    assert [Sandbox.delete_snapshot(snapshot) for _ in range(2)] == [True, False]


def test_metrics_and_logs(sandbox):
    before = sandbox.get_metrics()[-1]
    sh(sandbox, "head -c 30M /dev/zero > filler")
    after = until(lambda: [it for it in sandbox.get_metrics() if it.disk_used > before.disk_used + (25 << 20)])[0]
    assert after.cpu_count == 1 and 0 < after.mem_used < after.mem_total <= 512 << 20
    assert sandbox.get_metrics(end=before.timestamp - timedelta(days=1)) == []
    assert (
        "running" in rest("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?search=generation")[1]["logs"][0]["message"]
    )
    assert rest("GET", f"/sandboxes/{sandbox.sandbox_id}/logs?limit=1")[1]["logs"][0]["line"]


def test_what_is_not_supported_is_refused_by_name():
    with pytest.raises(Exception, match="does not support E2B's volume API"):
        Volume.create("any")
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(SandboxException, match="no template"):
        Sandbox.create("nothing-like-it")
    for fields, words in [
        ({"iam": {"tokens": {"a": {"audience": "b", "tokenType": "JWT-SVID"}}}}, "workload identity"),
        ({"network": {"egressProxy": {"address": "proxy.test:1080"}}}, "egressProxy"),
        ({"network": {"exposeLocalhostPorts": False}}, "exposeLocalhostPorts"),
        ({"network": {"denyOut": ["api.test"]}}, "no names"),
        ({"network": {"denyIn": []}}, "denyIn"),
        ({"readOnly": True}, "readOnly"),
        ({"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}}, "RAM"),
    ]:
        status, body = rest("POST", "/v2/sandboxes", {"templateID": "base", **fields})
        assert (status, body["code"]) == (400, 400) and words in body["message"], body
    assert rest("GET", "/teams")[1]["code"] == 404
