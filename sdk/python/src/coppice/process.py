"""A process in a sandbox. It lives in the guest, so a broken connection loses nothing."""

import asyncio
import base64
import contextlib
import io
from collections.abc import AsyncGenerator

from . import _loops
from ._transport import PIECE, Transport, route
from .errors import CoppiceError
from .models import ExecResult, Exit, Output

MAX_OUTPUT = 10 << 20
_SIGKILL = 9


class AsyncProcess:
    def __init__(self, transport: Transport, sandbox: str, id: str, offset: int = 0, written: int | None = 0) -> None:
        self._transport = transport
        self._path = route("/sandboxes/{}/processes/{}", sandbox, id)
        self._written = written
        self.id = id
        self.offset = offset
        """How much of stdout and stderr together has been read."""
        self.lost_bytes = 0
        """Output that the guest dropped because nobody was reading."""
        self.exit: Exit | None = None
        """Set once the output has been read to its end."""

    async def output(self) -> AsyncGenerator[Output, None]:
        """What has not been read yet, as it comes, until the process ends."""
        if self.exit:
            return
        async with contextlib.aclosing(self._transport.follow(f"{self._path}/output", self.offset, "exit")) as lines:
            async for line in lines:
                self.offset = line["next_offset"]
                self.lost_bytes += line.get("gap", 0)
                if "exit" in line:
                    self.exit = Exit(**line["exit"])
                elif "stdout" in line:
                    yield Output("stdout", base64.b64decode(line["stdout"]))
                elif "stderr" in line:
                    yield Output("stderr", base64.b64decode(line["stderr"]))

    async def wait(self, *, max_output: int = MAX_OUTPUT) -> ExecResult:
        """Reads to the end, and keeps the first `max_output` bytes of each stream."""
        kept, truncated = {"stdout": bytearray(), "stderr": bytearray()}, False
        async for piece in self.output():
            room = max_output - len(kept[piece.stream])
            kept[piece.stream] += piece.data[:room]
            truncated |= len(piece.data) > room
        assert self.exit
        return ExecResult(
            exit_code=self.exit.exit_code,
            timed_out=self.exit.timed_out,
            out_of_memory=self.exit.out_of_memory,
            truncated=truncated or self.lost_bytes > 0,
            stdout_bytes=bytes(kept["stdout"]),
            stderr_bytes=bytes(kept["stderr"]),
        )

    async def write(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """To its stdin, which `close` then ends. Make one such call at a time."""
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data) or 1, PIECE):
            piece = data[start : start + PIECE]
            await self._transport.call(
                "POST",
                f"{self._path}/stdin",
                query={"offset": self._written, "close": close and start + PIECE >= len(data)},
                raw=io.BytesIO(piece),
                repeat="never" if self._written is None else "freely",
            )
            if self._written is not None:
                self._written += len(piece)

    async def signal(self, number: int) -> None:
        """To its process group."""
        await self._transport.call("POST", f"{self._path}/signal", {"signal": number}, repeat="never")

    async def kill(self) -> None:
        """With all its descendants."""
        await self._transport.call("POST", f"{self._path}/signal", {"signal": _SIGKILL})

    async def resize(self, columns: int, rows: int) -> None:
        await self._transport.call("POST", f"{self._path}/resize", {"columns": columns, "rows": rows})


async def _feed(process: AsyncProcess, stdin: str | bytes | None) -> None:
    try:
        if stdin:
            await process.write(stdin, close=True)
    except CoppiceError as error:
        # A program need not read all of its input.
        if error.code not in ("stdin_closed", "process_not_found"):
            raise


async def run_to_end(process: AsyncProcess, stdin: str | bytes | None, max_output: int) -> ExecResult:
    """Kills the process if the caller is cancelled."""
    reading = asyncio.create_task(process.wait(max_output=max_output))
    feeding = asyncio.create_task(_feed(process, stdin))
    try:
        await asyncio.wait([reading, feeding], return_when=asyncio.FIRST_COMPLETED)
        if not reading.done():
            feeding.result()
        return await reading
    except asyncio.CancelledError:
        await _loops.tidy(process.kill)
        raise
    finally:
        reading.cancel()
        feeding.cancel()
