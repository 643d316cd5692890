"""Runs in each Jupyter kernel as it starts: the sandbox's variables, and results as data."""

import json
import os
import random
from pathlib import Path
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.core.interactiveshell import InteractiveShell

SANDBOX = Path("/run/coppice-environment")
applied: dict[str, str] = {}
hidden: dict[str, str | None] = {}


def enter(variables: dict[str, str]) -> None:
    """Before a cell. The kernel is older than its sandbox, and a fork's variables differ from its parent's."""
    # Every sandbox of the template would draw the same numbers.
    if "COPPICE_WARM_UP" in hidden:
        random.seed()
    for name, old in hidden.items():
        if old is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = old
    sandbox = dict(pair.split("=", 1) for pair in SANDBOX.read_text().split("\0") if pair)
    sandbox |= {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": sandbox["COPPICE_SANDBOX_ID"]}
    # What a cell has set since stays.
    os.environ.update(sandbox.items() - applied.items())
    applied.update(sandbox)
    hidden.clear()
    hidden.update({name: os.environ.get(name) for name in variables})
    os.environ.update(variables)


def as_json(value: Any) -> str | None:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return None


def as_columns(frame: Any) -> str:
    table = json.loads(frame.to_json(orient="split", date_format="iso", default_handler=str))
    return json.dumps({str(name): [row[index] for row in table["data"]] for index, name in enumerate(table["columns"])})


def install() -> None:
    shell: Any = InteractiveShell.instance()
    formats = shell.display_formatter
    for name in "json", "data":
        kind = f"coppice/{name}"
        formats.formatters[kind] = BaseFormatter(parent=formats, format_type=kind, print_method=f"_coppice_{name}_")
    for container in dict, list:
        formats.formatters["coppice/json"].for_type(container, as_json)
    formats.formatters["coppice/data"].for_type_by_name("pandas.core.frame", "DataFrame", as_columns)


install()
