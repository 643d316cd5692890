"""Tasks, the step cache and replays."""

from coppice import Client

SMALL = {"memory_bytes": 192 << 20, "disk_bytes": 768 << 20}


def test_a_task_streams_its_rollouts():
    client = Client()
    task = client.submit("echo $COPPICE_ROLLOUT | tee out", count=2, sandbox=SMALL, collect=["out"], timeout=60)
    assert sorted(it.result.stdout for it in task.results()) == ["0\n", "1\n"]
    assert task.info.state == "succeeded"
    assert [task.read(it.index, "out") for it in client.task(task.id).wait()] == [b"0\n", b"1\n"]


def test_exec_uses_the_step_cache():
    with Client().create(step_cache="a", **SMALL) as first, Client().create(step_cache="a", **SMALL) as second:
        ran, cached = (it.exec("tee note; head -c 4 /dev/urandom", stdin=b"\xff") for it in (first, second))
        assert (ran.cached, cached.cached, cached.stdout_bytes) == (False, True, ran.stdout_bytes)
        assert second.files.read("note") == b"\xff"


def test_a_recording_replays():
    with Client().create(record=True, **SMALL) as sandbox:
        sandbox.exec("cat", stdin="same")
        sandbox.exec("date +%N")
    [run] = Client().replay(sandbox.id)
    assert (run.verdict, run.divergence.kind) == ("stable", "stdout")
    assert "date" in run.divergence.description
