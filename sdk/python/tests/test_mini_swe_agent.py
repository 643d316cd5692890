"""mini-swe-agent's own agent, with a scripted model."""

import subprocess
import sys

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

NAME = "coppice.adapters.mini_swe_agent.CoppiceEnvironment"
SCRIPT = [
    "echo out; echo err >&2; exit 3",
    "echo $SAID > answer",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat /tmp/answer",
]


def test_a_task_is_submitted():
    environment = get_environment({"environment_class": NAME, "cwd": "/tmp", "env": {"SAID": "42"}})
    model = DeterministicModel(outputs=[make_output("Next.", [{"command": it}], cost=0) for it in SCRIPT])
    agent = DefaultAgent(model, environment, system_template="On {{system}}.", instance_template="{{task}}")
    assert agent.run("Answer.") == {"exit_status": "Submitted", "submission": "42\n"}
    assert agent.messages[0]["content"] == "On Linux."
    assert "<returncode>3</returncode>\n<output>\nout\nerr\n" in agent.messages[3]["content"]
    assert environment.execute({"command": "sleep 100"}, timeout=1)["returncode"] == -1
    environment.cleanup()


def test_a_runner_that_never_cleans_up_leaves_nothing(client):
    program = "from coppice.adapters.mini_swe_agent import *; kept = CoppiceEnvironment()"
    ended = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert ended.stderr == b"" and client.sandboxes() == []


def test_the_module_is_mini_extra():
    command = [sys.executable, "-m", "coppice.adapters.mini_swe_agent", "swebench", "--help"]
    assert "--subset" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
