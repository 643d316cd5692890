"""What harnesses expect because Docker does it."""

from collections.abc import Sequence
from typing import Unpack

from ..errors import CoppiceError
from ..inputs import CommandOptions, Grant, LocalPath, load_grant
from ..models import ExecResult
from ..process import MAX_OUTPUT
from ..sandbox import AsyncSandbox

# A harness removes its sandboxes. This is for one that was killed.
TTL_SECONDS = 24 * 3600

_CANNOT_START = {"program_not_found": 127, "not_executable": 126, "unknown_user": 126, "file_not_found": 126}


def internet(instead: LocalPath | None = None) -> Grant:
    return load_grant(instead) if instead else {"allow": [{"host": "public", "all_ports": True}]}


async def run(
    sandbox: AsyncSandbox,
    argv: Sequence[str],
    stdin: str | bytes | None = None,
    *,
    max_output: int = MAX_OUTPUT,
    raising: str | None = None,
    **options: Unpack[CommandOptions],
) -> ExecResult:
    """A command that cannot start has failed, as in a shell, unless the reason's code is `raising`."""
    try:
        return await sandbox.exec(argv, stdin=stdin, max_output=max_output, **options)
    except CoppiceError as error:
        if error.code not in _CANNOT_START or error.code == raising:
            raise
        return ExecResult(_CANNOT_START[error.code], False, False, False, b"", f"{error.message}\n".encode())
