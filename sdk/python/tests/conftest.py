"""These run against a real server, which `tests/tests/e2e/sdk.rs` starts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from coppice import Client


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def client():
    return Client()


@pytest.fixture(scope="module")
def sandbox(client):
    with client.create() as made:
        yield made


@pytest.fixture
def write(tmp_path):
    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write_files


@pytest.fixture
def harbor(write):
    """Runs a task's own solution, and returns the trial's folder once its reward is 1."""

    def solve(files):
        top = write({f"task/{name}": text for name, text in (files | {"instruction.md": "Do it."}).items()})
        command = [Path(sys.executable).with_name("harbor"), "run", "--path", top / "task", "--jobs-dir", top / "jobs"]
        command += ["--agent", "oracle", "--env", "coppice.adapters.harbor:CoppiceEnvironment"]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
        [path] = top.glob("jobs/*/*/result.json")
        result = json.loads(path.read_text())
        assert result["exception_info"] is None, result["exception_info"]["exception_traceback"]
        logs = {it.name: it.read_text() for it in path.parent.rglob("*.txt")}
        assert result["verifier_result"]["rewards"] == {"reward": 1}, logs
        return path.parent

    return solve
