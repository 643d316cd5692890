"""Inspect's own checks of a sandbox, and a whole evaluation."""

import subprocess
import sys
from pathlib import Path

import pytest
from coppice.adapters.inspect import CoppiceSandboxEnvironment as Provider
from coppice.adapters.inspect_config import settings
from inspect_ai.log import read_eval_log
from inspect_ai.util._sandbox.self_check import *

pytestmark = pytest.mark.anyio

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def look():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "-c", "echo $(cat /built given) $SAID $PWD"])).stdout
        return state
    return solve

@task
def looking():
    sample = Sample("Look.", target="one two three /work", files={"given": "two\\n"})
    return Task([sample], solver=look(), scorer=match("exact"), sandbox="coppice")
"""
COMPOSE = """
services:
  default:
    build: .
    command: tail -f /dev/null
    init: true
    network_mode: none
    working_dir: /work
    environment: [SAID=three]
"""


@pytest.fixture(scope="module")
async def sandbox_env():
    environments = await Provider.sample_init("check", None, {})
    yield environments["default"]
    await Provider.sample_cleanup("check", None, environments, False)


def test_an_evaluation_finds_the_provider_and_its_compose_file(write):
    dockerfile = "FROM base\nUSER root\nCOPY built /\n"
    top = write({"looking.py": TASK, "compose.yaml": COMPOSE, "Dockerfile": dockerfile, "built": "one\n"})
    command = [Path(sys.executable).with_name("inspect"), "eval", "looking.py", "--model", "none", "--display", "plain"]
    subprocess.run(command, cwd=top, check=True)
    [log] = map(read_eval_log, top.glob("logs/*"))
    assert log.status == "success", log.error
    assert log.samples[0].scores["match"].value == "C", log.samples[0].output.completion


def test_what_a_compose_file_asks_for_is_honoured_or_refused(write):
    def read(more):
        return settings(str(write({"compose.yaml": COMPOSE + more}) / "compose.yaml"))

    assert read("    mem_limit: 1.5gb\n").memory_bytes == 1536 << 20
    for more, named in [("    read_only: true\n", "read_only"), ("  other: {image: x}\n", "one service")]:
        with pytest.raises(ValueError, match=named):
            read(more)
