"""Harbor's own runner, on a task with two containers."""

import os
import shutil

TASK = """
artifacts = [{ source = "/www/index.html", service = "web" }]

[environment]
network_mode = "no-network"
env = { SAID = "a $b" }
"""
COMPOSE = """
services:
  main:
    depends_on: [web]
  web:
    build: .
    command: sh -c 'mkdir -p /www; echo served > /www/index.html; httpd -f -h /www'
    healthcheck: { test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1"], interval: 3s, timeout: 100s, retries: 20 }
"""


def test_a_task_is_solved_with_the_help_of_its_sidecar(harbor, tmp_path):
    (tmp_path / "task/environment").mkdir(parents=True)
    shutil.copy(os.environ["ROOT_TAR"], tmp_path / "task/environment/root.tar")
    trial = harbor(
        {
            "task.toml": TASK,
            "environment/Dockerfile": "FROM scratch\nADD root.tar /\n",
            "environment/docker-compose.yaml": COMPOSE,
            "solution/solve.sh": '#!/bin/bash\necho "$(wget -qO - http://web) $SAID" > /answer\n',
            "tests/test.sh": """#!/bin/bash
                cat /answer
                [ "$(cat /answer)" = 'served a $b' ]
                echo $((! $?)) > /logs/verifier/reward.txt""",
        }
    )
    assert [it.read_text() for it in trial.glob("artifacts/**/index.html")] == ["served\n"]
