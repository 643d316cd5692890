import base64

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create(timeout=3600, envs={"OF_SANDBOX": "set"}, request_timeout=900) as sandbox:
        yield sandbox


def test_results_output_and_errors(sandbox):
    ran = sandbox.run_code("import sys; print('out'); print('err', file=sys.stderr); {'a': [1]}")
    assert ("".join(ran.logs.stdout), "".join(ran.logs.stderr), ran.results[0].json) == ("out\n", "err\n", {"a": [1]})
    error = sandbox.run_code("1 / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero") and "1 / 0" in error.traceback
    read = "import os; os.getenv('OF_SANDBOX'), os.getenv('OWN')"
    assert [sandbox.run_code(read, envs=envs).text for envs in ({"OWN": "x"}, None)] == [
        "('set', 'x')",
        "('set', None)",
    ]
    with pytest.raises(Exception, match="only Python"):
        sandbox.run_code("1", language="r")


def test_plots_and_tables(sandbox):
    plot = sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()", timeout=900)
    assert base64.b64decode(plot.results[0].png).startswith(b"\x89PNG")
    table = sandbox.run_code("import pandas; pandas.DataFrame({'n': [1, 2]})", timeout=900).results[0]
    assert table.data == {"n": [1, 2]} and "<table" in table.html


def test_state_lasts_through_a_timeout_and_into_a_fork(sandbox):
    sandbox.run_code("count = 41")
    with pytest.raises(TimeoutException):
        sandbox.run_code("while True: pass", timeout=3)
    with sandbox.fork(timeout=600)[0] as fork:
        assert fork.run_code("count += 1; count").text == "42"
    assert sandbox.run_code("count").text == "41"


def test_contexts_are_apart_and_restart(sandbox):
    context = sandbox.create_code_context(cwd="/tmp", request_timeout=600)
    assert sandbox.run_code("import os; own = os.getcwd(); own", context=context).text == "/tmp"
    assert sandbox.run_code("own").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("own", context=context).error.name == "NameError"
    assert sandbox.run_code("import os; os._exit(1)", context=context).error.name == "KernelDied"
    sandbox.remove_code_context(context)
    assert context.id not in [it.id for it in sandbox.list_code_contexts()]


def test_sandboxes_draw_their_own_random_numbers(sandbox):
    draw = "import random; random.random()"
    with Sandbox.create(timeout=600, request_timeout=900) as other:
        assert float(sandbox.run_code(draw).text) != float(other.run_code(draw).text)
