"""A sandbox's files. Relative paths start where commands do, and `user` says whose permissions apply."""

import asyncio
import io
import shutil
import tempfile
from pathlib import Path

from . import _archive
from ._transport import Transport
from .inputs import LocalPath

MAX_READ = 256 << 20


class AsyncFiles:
    def __init__(self, transport: Transport, sandbox_path: str) -> None:
        self._transport = transport
        self._files, self._archive = f"{sandbox_path}/files", f"{sandbox_path}/archive"

    async def read(self, path: str, *, user: str | None = None, max_bytes: int = MAX_READ) -> bytes:
        content = io.BytesIO()
        await self._transport.download(self._files, {"path": path, "user": user}, content, max_bytes)
        return content.getvalue()

    async def read_text(self, path: str, *, user: str | None = None, max_bytes: int = MAX_READ) -> str:
        """As UTF-8, with its line ends as they are."""
        return (await self.read(path, user=user, max_bytes=max_bytes)).decode()

    async def write(self, path: str, data: str | bytes, *, user: str | None = None, mode: int | None = None) -> None:
        """Makes any missing parents."""
        query = {"path": path, "user": user, "mode": None if mode is None else f"{mode:o}"}
        content = io.BytesIO(data.encode() if isinstance(data, str) else data)
        await self._transport.call("PUT", self._files, query=query, raw=content)

    async def upload(self, local: LocalPath, path: str, *, user: str | None = None) -> None:
        """One file, with its mode."""
        query = {"path": path, "user": user, "mode": f"{Path(local).stat().st_mode & 0o777:o}"}
        with await asyncio.to_thread(open, local, "rb") as content:
            await self._transport.call("PUT", self._files, query=query, raw=content)

    async def download(
        self, path: str, local: LocalPath, *, user: str | None = None, max_bytes: int | None = None
    ) -> None:
        """One file. `local` is not touched until all of it has come."""
        with tempfile.TemporaryFile() as content:
            await self._transport.download(self._files, {"path": path, "user": user}, content, max_bytes)
            Path(local).parent.mkdir(parents=True, exist_ok=True)
            with await asyncio.to_thread(open, local, "wb") as file:
                await asyncio.to_thread(shutil.copyfileobj, content, file)

    async def upload_dir(self, local: LocalPath, path: str, *, user: str | None = None) -> None:
        """Puts the contents of `local` in `path`, with their modes and links."""
        with tempfile.TemporaryFile() as tar:
            await asyncio.to_thread(_archive.pack, Path(local), tar)
            await self._transport.call("PUT", self._archive, query={"path": f"{path or '.'}/.", "user": user}, raw=tar)

    async def download_dir(
        self, path: str, local: LocalPath, *, user: str | None = None, max_bytes: int | None = None
    ) -> None:
        """Puts the contents of `path` in `local`. Links that lead out of it are left out."""
        with tempfile.TemporaryFile() as tar:
            await self._transport.download(self._archive, {"path": path, "user": user}, tar, max_bytes)
            await asyncio.to_thread(_archive.unpack, tar, Path(local))
