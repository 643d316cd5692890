"""One sandbox: its commands, its timeline and its grant."""

import asyncio
import base64
import contextlib
from collections.abc import Sequence
from typing import Any, Self, Unpack, cast

from . import _loops
from ._transport import Transport, route
from .errors import NotFoundError, PlatformError
from .files import AsyncFiles
from .inputs import CommandOptions, ForkOptions, Grant, command_fields
from .models import Account, Commit, Decision, ExecResult, Exposure, ProcessInfo, SandboxInfo, Snapshot, Verdict
from .process import MAX_OUTPUT, AsyncProcess, run_to_end

# The guest enforces a timeout, and gets this long to say that it has.
_TIMEOUT_MARGIN = 30


class AsyncSandbox:
    """`async with` deletes it at the end of the block."""

    def __init__(self, transport: Transport, info: dict[str, Any]) -> None:
        self._transport = transport
        self.info = SandboxInfo(**info)
        """As of the last call that returned it."""
        self.id = self.info.id
        self._path = route("/sandboxes/{}", self.id)
        self.files = AsyncFiles(transport, self._path)

    def __repr__(self) -> str:
        return f"<sandbox {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A failure to delete must not hide the block's own.
        await (_loops.tidy(self.delete) if kind else self.delete())

    def _note(self, info: dict[str, Any]) -> SandboxInfo:
        self.info = SandboxInfo(**info)
        return self.info

    async def refresh(self) -> SandboxInfo:
        return self._note(await self._transport.call("GET", self._path))

    async def set_ttl(self, seconds: int) -> None:
        """Counted from now."""
        self._note(await self._transport.call("PATCH", self._path, {"ttl_seconds": seconds}))

    async def pause(self, *, disk_only: bool = False) -> None:
        self._note(await self._transport.call("POST", f"{self._path}/pause", {"disk_only": disk_only}))

    async def resume(self) -> None:
        self._note(await self._transport.call("POST", f"{self._path}/resume"))

    async def delete(self) -> None:
        """Its snapshots stay. It is no error if it is gone already."""
        with contextlib.suppress(NotFoundError):
            await self._transport.call("DELETE", self._path)

    async def expose(self, port: int, *, public: bool | None = None, ttl_seconds: int | None = None) -> Exposure:
        fields = {"port": port, "public": public, "ttl_seconds": ttl_seconds}
        return Exposure(**await self._transport.call("POST", f"{self._path}/expose", fields))

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes | None = None,
        max_output: int = MAX_OUTPUT,
        read_only: bool = False,
        **options: Unpack[CommandOptions],
    ) -> ExecResult:
        """Runs a command once, to its end. A string goes to `/bin/sh -c`, and a list to no shell.

        With a step cache, `read_only` says that it changes nothing, and cancelling the call leaves it running.
        """
        if self.info.step_cache:
            return await self._step(command_fields(command, options) | {"read_only": read_only}, stdin, max_output)
        process = await self.start(command, stdin=bool(stdin), **options)
        timeout = options.get("timeout")
        try:
            async with asyncio.timeout(timeout and timeout + _TIMEOUT_MARGIN + self._transport.patience):
                return await run_to_end(process, stdin, max_output)
        except TimeoutError:
            raise PlatformError("guest_unresponsive", "the guest did not end the command at its timeout") from None

    async def _step(self, fields: dict[str, Any], stdin: str | bytes | None, max_output: int) -> ExecResult:
        given = stdin.encode() if isinstance(stdin, str) else stdin
        fields |= {"stdin": base64.b64encode(given).decode() if given else None, "encoding": "base64"}
        ran = await self._transport.call("POST", f"{self._path}/exec", fields, repeat="by_key")
        stdout, stderr = (base64.b64decode(ran[name]) for name in ("stdout", "stderr"))
        cut = ran["truncated"] or max(len(stdout), len(stderr)) > max_output
        ending = ran["exit_code"], ran["timed_out"], ran["out_of_memory"]
        return ExecResult(*ending, cut, stdout[:max_output], stderr[:max_output], ran["cached"])

    async def start(
        self,
        command: str | Sequence[str],
        *,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        await_reader: bool = True,
        **options: Unpack[CommandOptions],
    ) -> AsyncProcess:
        """Starts a command and returns. `stdin` keeps its input open, and `terminal` is columns and rows.

        With `await_reader` it blocks while much of its output is unread. Without, the oldest output is dropped.
        """
        fields = {
            **command_fields(command, options),
            "stdin": stdin,
            "terminal": terminal and {"columns": terminal[0], "rows": terminal[1]},
            "await_reader": await_reader,
        }

        async def begin() -> AsyncProcess:
            started = await self._transport.call("POST", f"{self._path}/processes", fields, repeat="by_key")
            return AsyncProcess(self._transport, self.id, started["id"])

        return await _loops.undo_if_cancelled(begin(), AsyncProcess.kill)

    async def processes(self) -> list[ProcessInfo]:
        return [ProcessInfo(**it) for it in (await self._transport.call("GET", f"{self._path}/processes"))["processes"]]

    def attach(self, process: str, *, offset: int = 0) -> AsyncProcess:
        """A process that was started elsewhere, or before a fork or rewind, by its id in `processes`."""
        return AsyncProcess(self._transport, self.id, process, offset, written=None)

    async def snapshot(
        self, name: str | None = None, *, wait: bool = True, disk_only: bool = False, ttl_seconds: int | None = None
    ) -> Snapshot:
        """With `wait`, it is durable when this returns."""
        fields = {"name": name, "no_wait": not wait, "disk_only": disk_only, "ttl_seconds": ttl_seconds}
        return Snapshot(**await self._transport.call("POST", f"{self._path}/snapshots", fields, repeat="by_key"))

    async def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> list["AsyncSandbox"]:
        """New sandboxes from its present state: all of them, or none."""

        async def make() -> list[AsyncSandbox]:
            made = await self._transport.call(
                "POST", f"{self._path}/fork", {**options, "count": count}, repeat="by_key"
            )
            return [AsyncSandbox(self._transport, info) for info in made["sandboxes"]]

        return await _loops.undo_if_cancelled(make(), lambda forks: asyncio.gather(*(it.delete() for it in forks)))

    async def rewind(self, snapshot: Snapshot | str | None = None, *, turn: int | None = None) -> list[Decision]:
        """To a snapshot, or the end of a turn. Returns the effects on the world since then, which stay done."""
        if snapshot is None and turn is None:
            raise TypeError("give a snapshot or a turn")
        fields = {"snapshot": snapshot, "turn": turn}
        result = await self._transport.call("POST", f"{self._path}/rewind", fields)
        self._note(result["sandbox"])
        return [Decision(**it) for it in result["effects_not_undone"]]

    async def commit(self) -> Commit:
        """Runs this speculative fork's held calls, and abandons its siblings."""
        result = await self._transport.call("POST", f"{self._path}/commit", repeat="never")
        self._note(result.pop("sandbox"))
        return Commit(**result)

    async def grant(self) -> Grant:
        return cast(Grant, await self._transport.call("GET", f"{self._path}/grant"))

    async def set_grant(self, grant: Grant) -> None:
        """Replaces it, and closes the connections that the new one does not allow."""
        await self._transport.call("PUT", f"{self._path}/grant", {"grant": grant})

    async def revoke_grant(self) -> None:
        """With all that was delegated from it."""
        await self._transport.call("POST", f"{self._path}/grant/revoke")

    async def check_grant(self, url: str, *, method: str = "GET") -> Verdict:
        """What would be decided. Nothing is sent or spent."""
        return Verdict(
            **await self._transport.call("POST", f"{self._path}/grant/check", {"url": url, "method": method})
        )

    async def budget(self) -> list[Account]:
        """Its own, then those that it also spends from."""
        return [Account(**it) for it in (await self._transport.call("GET", f"{self._path}/budget"))["accounts"]]

    async def decisions(self, *, kind: str | None = None, verdict: str | None = None) -> list[Decision]:
        """Its records in the audit log, oldest first."""
        query = {"sandbox": self.id, "kind": kind, "verdict": verdict}
        return [Decision(**it) for it in await self._transport.pages("/audit", "decisions", query)]
