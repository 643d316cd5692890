"""What the first generation of the SDK lacks."""

import asyncio
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from conftest import coppice, curl, serve, sh, until
from e2b import ALL_TRAFFIC, AsyncSandbox, Sandbox, SandboxState, Secret, Template


def test_forks_go_their_own_ways(create):
    parent = create()
    parent.files.write("/dev/shm/state", "shared")
    forks = parent.fork(count=2, timeout=600)
    forks[0].files.write("/dev/shm/state", "own")
    assert [it.files.read("/dev/shm/state") for it in (parent, *forks)] == ["shared", "own", "shared"]
    assert sh(forks[1], "echo $E2B_SANDBOX_ID") == forks[1].sandbox_id
    assert parent.list_snapshots().next_items() == []
    assert [it.kill() for it in forks] == [True, True]


def test_a_pause_without_memory_reboots(create):
    sandbox = create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}})
    before = sh(sandbox, "echo kept > file; cat /proc/sys/kernel/random/boot_id")
    sandbox.set_timeout(1)
    until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.get_info().paused_expires_at is None
    asked = datetime.now(UTC)
    sandbox.set_paused_retention(7200)
    assert sandbox.get_info().paused_expires_at >= asked + timedelta(seconds=7199.999)
    sandbox.connect(request_timeout=600)
    assert sh(sandbox, "cat file") == "kept" and sh(sandbox, "cat /proc/sys/kernel/random/boot_id") != before


def test_a_snapshots_name_moves(create):
    sandbox = create()
    for text in "first", "second":
        sandbox.files.write("note", text)
        assert sandbox.create_snapshot(name="moving").names == ["moving:default"]
    assert create("moving").files.read("note") == "second"
    with pytest.raises(Exception, match="already a snapshot"):
        Template.build(Template().from_template("base"), "moving")
    sandbox.pause()
    kept = sandbox.create_snapshot(name="of-pause").snapshot_id
    with pytest.raises(Exception, match="called of-pause already"):
        sandbox.create_snapshot(name="another")
    assert create(kept).files.read("note") == "second"


def test_a_secret_reaches_the_upstream_and_never_the_guest(create):
    token = os.environ["TOKEN"]
    secret = Secret.create("Upstream", "stale-value", metadata={"of": "test"})
    rules = {"api.test": [{"transform": {"headers": {"Authorization": f"Bearer {Secret.fill(secret)}"}}}]}
    sandbox = create(network={"deny_out": [ALL_TRAFFIC], "allow_out": ["api.test"], "rules": rules})
    assert sh(sandbox, "curl -s https://api.test/private") == "who are you?"
    updated = Secret.update("upstream", token)
    assert (updated.version, updated.metadata) == (2, {"of": "test"})
    assert sh(sandbox, "curl -s https://api.test/private") == "hello"
    assert sh(sandbox, "curl -s https://api.test/echo") == "Bearer " + "*" * len(token)
    shown = coppice("audit", "ls", "--json", "--sandbox", sandbox.sandbox_id) + str(sandbox.get_info())
    assert '"upstream"' in shown and token not in shown
    assert "upstream" in [it.name for it in Secret.list().next_items()]
    assert Secret.destroy(secret.secret_id)
    assert "secret_unavailable" in sh(sandbox, "curl -s https://api.test/private")
    with pytest.raises(Exception, match='no secret "upstream"'):
        sandbox.update_network({"rules": rules})


def test_a_rule_cannot_send_a_secret_past_its_own_hosts(create):
    os.system('echo bound-value | "$COPPICE" secret set bound --host api.test --as bearer')
    rules = {"*.test": [{"transform": {"headers": {"X-Key": Secret.fill("bound")}}}]}
    sandbox = create(network={"deny_out": [ALL_TRAFFIC], "allow_out": ["*.test"], "rules": rules})
    assert sh(sandbox, "curl -s https://api.test") == "hello"
    assert "secret_host_mismatch" in sh(sandbox, "curl -s https://other.test")


def test_compressed_uploads_with_metadata(sandbox):
    sandbox.files.write("packed", "x" * 100_000, gzip=True, metadata={"origin": "test"})
    info = sandbox.files.get_info("packed")
    assert (info.size, info.metadata) == (100_000, {"origin": "test"})
    sandbox.files.write("packed", "plain")
    assert not sandbox.files.get_info("packed").metadata


def test_a_port_that_speaks_tls(create):
    sandbox = create(network={"https_ports": [8443]})
    sandbox.files.write("pair.pem", Path("cert.pem").read_text() + Path("key.pem").read_text())
    serve(sandbox, 8443, tls=True)
    assert curl(f"https://{sandbox.get_host(8443)}")[0] == 200


def test_templates_are_listed_and_deleted():
    built = Template.build(Template().from_template("base").set_envs({"A": "b"}), "listed", cpu_count=1, memory_mb=512)
    assert {"base", "listed"} <= {it.template_id for it in Template.list().next_items()}
    assert [it.build_id for it in Template.list_builds("listed").next_items()] == [built.build_id]
    assert not Sandbox.delete_snapshot("listed:default") and Template.exists("listed")
    assert Template.delete("listed") and not Template.exists("listed")


def test_streams_and_their_end_when_the_sandbox_is_killed(create):
    async def run(sandbox):
        events = asyncio.Queue()
        watcher = await sandbox.files.watch_dir("/tmp", events.put_nowait, timeout=0)
        await sandbox.files.make_dir("/tmp/new")
        assert (await events.get()).name == "new"
        await watcher.stop()
        command = await sandbox.commands.run("sleep 1000", background=True, timeout=0)
        await sandbox.kill()
        with pytest.raises(Exception, match="killed|end of life|not found"):
            await command.wait()

    async def connect():
        await run(await AsyncSandbox.connect(create().sandbox_id))

    asyncio.run(connect())


def test_a_repeated_create_makes_one_sandbox(create):
    ids = [create(api_headers={"Idempotency-Key": "once"}).sandbox_id for _ in range(2)]
    assert ids[0] == ids[1] and Sandbox.get_info(ids[0]).state == SandboxState.RUNNING


def test_a_failed_install_of_the_usual_programs_warns_every_time():
    small = {"cpu_count": 1, "memory_mb": 512}
    script = "rm /usr/bin/git /usr/bin/apt-get; ln -s false /usr/bin/apt-get"
    Template.build(Template().from_template("base").run_cmd(script, user="root"), "lacking", **small)
    entries = []
    for _ in range(2):
        Template.build(Template().from_image("lacking"), "on-lacking", on_build_logs=entries.append, **small)
    assert sum(entry.message.startswith("warning: going on without") for entry in entries) == 2
