"""The way in: sandboxes, snapshots, templates and approvals of one team."""

import asyncio
import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from . import _context, _loops, errors
from ._transport import Transport, route
from .errors import NotFoundError
from .inputs import BuildOptions, CreateOptions, LocalPath, TaskOptions, command_fields, read_text
from .models import Approval, Diff, ReplayRun, Snapshot, Template
from .sandbox import AsyncSandbox
from .task import AsyncTask


class AsyncClient:
    """It needs no closing, and can be used on any event loop."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        team: str | None = None,
        ca_file: str | None = None,
        patience: float = 120,
    ) -> None:
        """The first four default to `COPPICE_URL`, `COPPICE_API_KEY`, `COPPICE_TEAM` and `COPPICE_CA_FILE`.

        `patience` is how many seconds a call keeps trying after its first failure.
        """
        self._transport = Transport.configure(url, api_key, team, ca_file, patience)

    async def create(self, **options: Unpack[CreateOptions]) -> AsyncSandbox:
        async def make() -> AsyncSandbox:
            info = await self._transport.call("POST", "/sandboxes", options, repeat="by_key")
            return AsyncSandbox(self._transport, info)

        return await _loops.undo_if_cancelled(make(), AsyncSandbox.delete)

    async def sandbox(self, id_or_name: str) -> AsyncSandbox:
        return AsyncSandbox(self._transport, await self._transport.call("GET", route("/sandboxes/{}", id_or_name)))

    async def sandboxes(self, labels: Mapping[str, str] | None = None) -> list[AsyncSandbox]:
        """Those that have all of these labels."""
        found = await self._transport.pages("/sandboxes", "sandboxes")
        return [AsyncSandbox(self._transport, it) for it in found if (labels or {}).items() <= it["labels"].items()]

    async def submit(self, command: str | Sequence[str], **options: Unpack[TaskOptions]) -> AsyncTask:
        """Queues a command for `count` sandboxes that start together."""
        info = await self._transport.call("POST", "/tasks", command_fields(command, options), repeat="by_key")
        return AsyncTask(self._transport, info)

    async def task(self, id: str) -> AsyncTask:
        return AsyncTask(self._transport, await self._transport.call("GET", route("/tasks/{}", id)))

    async def replay(self, recording: str, *, runs: int = 1) -> list[ReplayRun]:
        """A recording has the id of its sandbox. The last run has the verdict."""
        lines = await self._transport.lines(route("/recordings/{}/replay", recording), {"runs": runs})
        return [ReplayRun(**line) for line in lines]

    async def snapshots(self, sandbox: str | None = None) -> list[Snapshot]:
        return [Snapshot(**it) for it in await self._transport.pages("/snapshots", "snapshots", {"sandbox": sandbox})]

    async def delete_snapshot(self, id_or_name: str) -> None:
        """Its children stay. It is no error if it is gone already."""
        with contextlib.suppress(NotFoundError):
            await self._transport.call("DELETE", route("/snapshots/{}", id_or_name))

    async def diff(self, before: str, after: str, *, path: str | None = None) -> Diff:
        """The files that differ. Each side is the id or name of a snapshot or a sandbox."""
        return Diff(**await self._transport.call("POST", "/diff", {"from": before, "to": after, "path": path}))

    async def template(self, id_or_name: str) -> Template:
        return Template(**await self._transport.call("GET", route("/templates/{}", id_or_name)))

    async def build(
        self,
        name: str,
        *,
        image: str | None = None,
        dockerfile: LocalPath | None = None,
        context: LocalPath | None = None,
        on_log: Callable[[str], object] | None = None,
        **options: Unpack[BuildOptions],
    ) -> Template:
        """From an image or a Dockerfile, whose directory is the default context. Equal builds that overlap are one."""
        fields = {**options, "names": [name], "image": image}
        if dockerfile:
            path = Path(dockerfile)
            fields |= {"dockerfile": read_text(path), "context": await self._upload(path, Path(context or path.parent))}
        build = await self._transport.call("POST", "/builds", fields)
        async for line in self._transport.follow(route("/builds/{}/logs", build["id"]), 0, "build"):
            if on_log and line["text"]:
                on_log(line["text"])
            build = line.get("build") or build
        if build.get("error"):
            raise errors.from_json(build["error"])
        return await self.template(build["template"])

    async def _upload(self, dockerfile: Path, context: Path) -> str:
        with tempfile.TemporaryFile() as tar:
            await asyncio.to_thread(_context.pack, dockerfile, context, tar)
            tar.seek(0)
            digest = "sha256:" + (await asyncio.to_thread(hashlib.file_digest, tar, "sha256")).hexdigest()
            try:
                await self._transport.call("GET", f"/blobs/{digest}")
            except NotFoundError:
                await self._transport.call("PUT", f"/blobs/{digest}", raw=tar)
        return digest

    async def approvals(self, *, state: str = "pending", sandbox: str | None = None) -> list[Approval]:
        """The most urgent first. `state` can be `all`."""
        query = {"state": state, "sandbox": sandbox}
        return [Approval(**it) for it in await self._transport.pages("/approvals", "approvals", query)]

    async def approval(self, id: str) -> Approval:
        """With the exact request."""
        return Approval(**await self._transport.call("GET", route("/approvals/{}", id)))

    async def approve(self, approval: Approval | str, *, comment: str | None = None) -> Approval:
        return await self._review("approve", approval, comment)

    async def deny(self, approval: Approval | str, *, comment: str | None = None) -> Approval:
        """The caller is shown the comment."""
        return await self._review("deny", approval, comment)

    async def _review(self, verb: str, approval: Approval | str, comment: str | None) -> Approval:
        id, digest = (approval, None) if isinstance(approval, str) else (approval.id, approval.digest)
        path = route("/approvals/{}/{}", id, verb)
        return Approval(
            **await self._transport.call("POST", path, {"digest": digest, "comment": comment}, repeat="never")
        )

    async def request(
        self, method: str, path: str, json: Mapping[str, Any] | None = None, *, query: Mapping[str, Any] | None = None
    ) -> Any:
        """Any other route under `/api/v1` that answers with JSON. Only a GET is sent again after a break."""
        return await self._transport.call(
            method, path, json, query=query, repeat="freely" if method == "GET" else "never"
        )
