import gzip
import hashlib
import os

import pytest
from conftest import curl, sh, until
from e2b import CommandExitException, FilesystemEventType, FileType, NotFoundException, PtySize, TimeoutException


def test_commands(sandbox):
    assert sh(sandbox, "echo $(whoami) $PWD $OF_SANDBOX $OWN", envs={"OWN": "a'b"}) == "user /home/user set a'b"
    assert sh(sandbox, "echo $PATH", envs={"PATH": "/own:/usr/bin"}) == "/own:/usr/bin"
    assert sh(sandbox, "echo $(whoami) $PWD", user="root", cwd="/etc") == "root /etc"
    assert sh(sandbox, f"x='{'é' * 200_000}'; echo ${{#x}} $#") == "200000 0"
    for script, code, errors in ("echo no >&2; exit 3", 3, "no\n"), ("kill -TERM $$", 143, ""):
        with pytest.raises(CommandExitException) as failure:
            sh(sandbox, script)
        assert (failure.value.exit_code, failure.value.stderr) == (code, errors)


def test_a_kill_or_timeout_ends_the_whole_tree(sandbox):
    command = sandbox.commands.run("setsid sleep 9001 & wait", background=True, timeout=0, envs={"A": "b"})
    listed = next(it for it in sandbox.commands.list() if it.pid == command.pid)
    assert (listed.cmd, listed.args[-1], dict(listed.envs)) == ("/bin/bash", "setsid sleep 9001 & wait", {"A": "b"})
    until(lambda: sh(sandbox, "pgrep -x sleep || :"))
    assert [sandbox.commands.kill(command.pid) for _ in range(2)] == [True, False]
    with pytest.raises(TimeoutException):
        sandbox.commands.run("setsid sleep 9002 & wait", timeout=5)
    until(lambda: sh(sandbox, "pgrep -x sleep || echo none") == "none")


def test_a_terminal(sandbox):
    terminal, output = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=97))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=output.append).exit_code == 0
    assert b"31 97" in b"".join(output)


def test_files(sandbox):
    files, noise = sandbox.files, os.urandom(5 << 20)
    written = files.write_files([{"path": "a/b é/noise", "data": noise}, {"path": "~/a/empty", "data": ""}])
    assert [it.path for it in written] == ["/home/user/a/b é/noise", "/home/user/a/empty"]
    assert sh(sandbox, "sha256sum < a/b*/noise").startswith(hashlib.sha256(noise).hexdigest())
    assert (files.read("a/b é/noise", format="bytes"), files.read("a/empty")) == (noise, "")
    assert files.read("/proc/sys/kernel/ostype") == "Linux\n"
    assert [files.make_dir("a/c") for _ in range(2)] == [True, False]
    files.rename("a/empty", "a/c/moved")
    listed = [(it.name, it.type, it.owner) for it in files.list("a", depth=2)]
    kinds = {"b é": "dir", "noise": "file", "c": "dir", "moved": "file"}
    assert listed == [(name, FileType(kind), "user") for name, kind in kinds.items()]
    info = files.get_info("a/b é/noise")
    assert (info.size, info.mode, info.permissions) == (len(noise), 0o644, "-rw-r--r--")
    sh(sandbox, "ln -s c a/link")
    assert files.get_info("a/link").symlink_target == "/home/user/a/c"
    files.remove("a")
    assert not files.exists("a")
    with pytest.raises(NotFoundException):
        files.read("a/b é/noise")


def test_a_recursive_watch_follows_new_and_moved_directories(sandbox):
    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched", recursive=True)
    sh(sandbox, "cd watched; mkdir -p x/y; touch x/y/early")
    assert "x/y/early" in [event.name for event in watcher.get_new_events()]
    sandbox.files.rename("watched/x", "watched/z")
    watcher.get_new_events()
    sandbox.files.remove("watched/z/y/early")
    assert [(it.name, it.type) for it in watcher.get_new_events()] == [("z/y/early", FilesystemEventType.REMOVE)]
    watcher.stop()


def test_signed_urls_open_one_file_and_no_browser_runs_it(sandbox, tmp_path):
    (tmp_path / "page").write_text("<script>1</script>")
    upload = sandbox.upload_url("page.html")
    assert curl(upload, "-F", f"file=@{tmp_path}/page;filename=/etc/elsewhere")[0] == 200
    assert not sandbox.files.exists("/etc/elsewhere")
    download = sandbox.download_url("page.html", use_signature_expiration=1000)
    status, _, reply = curl(download, "-i")
    assert status == 200 and reply.endswith("<script>1</script>")
    for header in (
        "content-disposition: attachment",
        "x-content-type-options: nosniff",
        "content-security-policy: sandbox",
    ):
        assert header in reply
    assert curl(download, "-r", "1-6")[::2] == (206, "script")
    expired = sandbox.download_url("page.html", use_signature_expiration=-10)
    for refused in download.replace("page.html", ".bashrc"), download + "&username=root", upload, expired:
        assert curl(refused)[0] == 401


def test_a_multipart_body_is_taken_in_many_parts_and_refused_without_any(sandbox, tmp_path):
    written = sandbox.files.write_files([{"path": f"many/{number}", "data": "x" * 20_000} for number in range(100)])
    assert len(written) == 100 and sh(sandbox, "cat many/* | wc -c") == "2000000"
    (tmp_path / "endless.gz").write_bytes(gzip.compress(bytes(50 << 20)))
    headers = "-H", "Content-Type: multipart/form-data; boundary=b", "-H", "Content-Encoding: gzip"
    status, _, reply = curl(sandbox.upload_url("endless"), *headers, "--data-binary", f"@{tmp_path}/endless.gz")
    assert status == 400 and "in no file" in reply


def test_a_token_opens_only_its_own_sandbox(sandbox, create):
    other = create()
    url, key = os.environ["E2B_SANDBOX_URL"], os.environ["E2B_API_KEY"]
    for header, status in [
        (f"X-Access-Token: {sandbox._envd_access_token}", 200),
        (f"X-Access-Token: {other._envd_access_token}", 401),
        (f"Cookie: X-Access-Token={sandbox._envd_access_token}; X-API-Key={key}", 401),
    ]:
        assert (
            curl(f"{url}/files?path=/etc/passwd", "-H", f"E2b-Sandbox-Id: {sandbox.sandbox_id}", "-H", header)[0]
            == status
        )
    assert curl(f"{url}/v2/sandboxes", "-H", f"X-API-Key: {sandbox._envd_access_token}")[0] == 401
