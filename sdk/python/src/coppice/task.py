"""A command that has been queued for a group of sandboxes."""

import io
from collections.abc import AsyncGenerator
from typing import Any

from ._transport import Transport, route
from .models import Rollout, TaskInfo


class AsyncTask:
    def __init__(self, transport: Transport, info: dict[str, Any]) -> None:
        self._transport = transport
        self.info = TaskInfo(**info)
        """As of the last call that returned it."""
        self.id = self.info.id
        self._path = route("/tasks/{}", self.id)

    async def refresh(self) -> TaskInfo:
        self.info = TaskInfo(**await self._transport.call("GET", self._path))
        return self.info

    async def cancel(self) -> None:
        self.info = TaskInfo(**await self._transport.call("POST", f"{self._path}/cancel"))

    async def results(self) -> AsyncGenerator[Rollout, None]:
        """Each rollout as it ends."""
        async for line in self._transport.follow(f"{self._path}/results", 0, "task"):
            if ended := line["task"]:
                self.info = TaskInfo(**ended)
            yield Rollout(**line)

    async def wait(self) -> list[Rollout]:
        """All of them, by index."""
        return sorted([rollout async for rollout in self.results()], key=lambda it: it.index)

    async def read(self, index: int, path: str) -> bytes:
        """What that rollout had at a path of `collect`. A directory comes as a tar."""
        into = io.BytesIO()
        await self._transport.download(f"{self._path}/files", {"index": index, "path": path}, into, None)
        return into.getvalue()
