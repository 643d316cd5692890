"""The calls, blocking and async."""

import asyncio
import json
import os
import runpy
from pathlib import Path

import pytest
from coppice import AsyncClient, Client, CommandError, CoppiceError, NotFoundError, load_grant


def test_commands(sandbox):
    ran = sandbox.exec(
        "cat; echo $SAID $PWD $USER >&2; exit 3", stdin="é", env={"SAID": "a"}, workdir="/tmp", user="root"
    )
    assert (ran.exit_code, ran.stdout, ran.stderr) == (3, "é", "a /tmp root\n")
    with pytest.raises(CommandError, match="exited with 3"):
        ran.check()
    assert sandbox.exec(["echo", "$HOME; *"]).stdout == "$HOME; *\n"
    late = sandbox.exec("sleep 100", timeout=0.5)
    assert (late.timed_out, late.exit_code) == (True, 124)
    long = sandbox.exec("seq 1000", max_output=4)
    assert (long.stdout, long.truncated) == ("1\n2\n", True)
    assert sandbox.exec("true", stdin=bytes(3 << 20)).exit_code == 0


def test_a_process_is_fed_and_found_again(sandbox):
    process = sandbox.start("cat", stdin=True)
    process.write("one")
    assert next(process.output()).data == b"one"
    assert process.id in [it.id for it in sandbox.processes()]
    again = sandbox.attach(process.id, offset=process.offset)
    again.write("two", close=True)
    assert again.wait().stdout == "two"


def test_files(sandbox, write):
    sandbox.files.write("a b/é?#%41.txt", "x\r\n", mode=0o700)
    assert sandbox.exec("stat -c '%a %n' a*/*").stdout == "700 a b/é?#%41.txt\n"
    assert sandbox.files.read_text("a b/é?#%41.txt") == "x\r\n"
    with pytest.raises(NotFoundError):
        sandbox.files.read("nothing")
    with pytest.raises(CoppiceError, match="too_large"):
        sandbox.files.read("/bin/bash", max_bytes=10)
    with pytest.raises(CoppiceError, match="permission_denied"):
        sandbox.files.write("/etc/refused", bytes(30 << 20))

    top = write({"up/deep/file": "content"})
    (top / "up/link").symlink_to("deep/file")
    (top / "up/deep/file").chmod(0o755)
    sandbox.files.upload_dir(top / "up", "not/there")
    sandbox.exec("cd not/there; ln -s /etc/passwd out; ln -s ../.. above; mkfifo pipe").check()
    for number, path in enumerate(["not/there", "not/there/", "not/there/."]):
        sandbox.files.download_dir(path, down := top / f"down{number}")
        assert sorted(it.name for it in down.iterdir()) == ["deep", "link"]
        assert (down / "link").read_text() == "content" and os.access(down / "deep/file", os.X_OK)


def test_snapshots_forks_and_rewinds(client, sandbox):
    sandbox.files.write("note", "before")
    snapshot = sandbox.snapshot("clean")
    sandbox.files.write("note", "after!")
    assert "/home/user/note" in [it.path for it in client.diff("clean", sandbox.id, path="/home/user").changes]
    [fork] = sandbox.fork()
    with fork:
        assert sandbox.rewind(snapshot) == []
        assert (sandbox.files.read("note"), fork.files.read("note")) == (b"before", b"after!")
        fork.pause()
        assert fork.info.state == "paused"
        fork.resume()
        assert fork.exec("cat note").stdout == "after!"
    client.delete_snapshot("clean")
    assert snapshot.id not in [it.id for it in client.snapshots(sandbox.id)]


def test_grants_and_approvals(client, sandbox, tmp_path):
    text = '[[allow]]\nhost = "api.test"\napproval = true\n[budget]\nrequests = 5\n'
    (tmp_path / "grant.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    sandbox.set_grant(load_grant(tmp_path / "grant.toml"))
    assert sandbox.grant()["allow"][0]["host"] == "api.test"
    assert [sandbox.check_grant(f"http://{it}.test/").verdict for it in ["api", "other"]] == ["defer", "deny"]

    def post(path, wait):
        return sandbox.exec(["curl", "-s", "-d", "x", "-H", f"Coppice-Wait: {wait}", f"http://api.test/{path}"]).stdout

    wanted, unwanted = (json.loads(post(path, 0))["error"]["approval"] for path in ["sdk-wanted", "sdk-unwanted"])
    assert {it.id for it in client.approvals()} == {wanted, unwanted}
    assert client.approval(wanted).request["url"].endswith("/sdk-wanted")
    client.approve(client.approval(wanted))
    client.deny(unwanted, comment="not today")
    assert post("sdk-wanted", 100) == "hello" and "not today" in post("sdk-unwanted", 100)
    assert sandbox.budget()[0].spent["requests"] == 1
    assert "/sdk-wanted" in [it.path for it in sandbox.decisions(verdict="defer")]
    sandbox.revoke_grant()
    assert sandbox.check_grant("http://api.test/").verdict == "deny"


@pytest.mark.anyio
async def test_a_cancelled_call_leaves_nothing(sandbox):
    running = asyncio.create_task(sandbox.aio.exec("touch began; sleep 4321"))
    await sandbox.aio.exec("until [ -e began ]; do sleep 0.1; done")
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (await sandbox.aio.exec("while pgrep -x sleep; do :; done", timeout=60)).exit_code == 0


def test_mistakes_are_named():
    with pytest.raises(CoppiceError, match="unauthenticated"):
        Client(api_key="wrong").sandboxes()
    with pytest.raises(CoppiceError, match="tempalte"):
        Client().create(tempalte="base")
    with pytest.raises(ValueError, match="http://"):
        AsyncClient("localhost:7700")


def test_the_tree_search_example(capsys):
    runpy.run_path(str(Path(__file__).parent.parent / "examples/tree_search.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "2 of 2 tests pass" in printed and "$1 * 2" in printed and "$1 / 2" in printed


def test_paths_objects_and_the_apis_own_timeout_are_taken(client):
    with client.create() as sandbox:
        assert sandbox.exec(["ls", "-d", Path("/tmp")]).stdout == "/tmp\n"
        assert sandbox.exec("sleep 100", timeout_ms=500).timed_out
        snapshot = sandbox.snapshot()
        assert [it.id for it in client.snapshots(sandbox)] == [snapshot.id]
        client.delete_snapshot(snapshot)
        assert client.snapshots(sandbox) == []
        with pytest.raises(TypeError, match="no text"):
            sandbox.exec(["ls", {1}])
