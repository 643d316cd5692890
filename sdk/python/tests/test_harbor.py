"""Harbor's own runner, on a task with a Dockerfile."""

TASK = """
[environment]
network_mode = "allowlist"
allowed_hosts = ["api.test"]
workdir = "/work"
env = { SAID = "two" }

[verifier]
network_mode = "no-network"
"""


def test_a_task_is_solved_under_its_network_policies(harbor):
    trial = harbor(
        {
            "task.toml": TASK,
            "environment/Dockerfile": "FROM base\nUSER root\nCOPY built /\n",
            "environment/built": "one",
            "solution/solve.sh": "#!/bin/bash\necho $(cat /built) $SAID $(curl -s api.test other.test) > answer\n",
            "tests/test.sh": """#!/bin/bash
                cat /work/answer
                [ "$(cat /work/answer)" = "one two hello" ] && ! curl -sf api.test
                echo $((! $?)) > /logs/verifier/reward.txt""",
        }
    )
    assert "one two hello" in (trial / "verifier/test-stdout.txt").read_text()
