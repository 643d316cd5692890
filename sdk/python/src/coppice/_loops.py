"""What lives as long as an event loop: its connections, its clean-ups, and the loop behind the blocking calls."""

import asyncio
import atexit
import contextlib
import functools
import os
import socket
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import aiohttp

from .errors import CoppiceError

T = TypeVar("T")

TIDY_SECONDS = 5
# Calls have no deadline, so this is how one learns that its server's machine has gone.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, object]] = {}
_tidying: set[asyncio.Task[None]] = set()


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


async def _open_session() -> AsyncGenerator[aiohttp.ClientSession, None]:
    """A loop closes its generators as it ends, so nobody has to close a client."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_socket),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        cookie_jar=aiohttp.DummyCookieJar(),
        # A line can be twice this long, and a rollout's result has up to 12 MiB of escapes.
        read_bufsize=8 << 20,
    ) as opened:
        try:
            yield opened
        finally:
            del _sessions[asyncio.get_running_loop()]


async def session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        holder = _open_session()
        _sessions[loop] = (await anext(holder), holder)
    return _sessions[loop][0]


async def tidy(job: Callable[[], Awaitable[object]]) -> None:
    """For a caller that is being cancelled. The job goes on even if it is cancelled again."""

    async def quietly() -> None:
        with contextlib.suppress(CoppiceError):
            await job()

    task = asyncio.create_task(quietly())
    _tidying.add(task)
    task.add_done_callback(_tidying.discard)
    await asyncio.wait([task], timeout=TIDY_SECONDS)


async def undo_if_cancelled(make: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[object]]) -> T:
    """The server finishes a call whose caller has left, and only the answer says what it made."""
    making = asyncio.create_task(make)

    async def undo_it() -> None:
        await undo(await making)

    try:
        return await asyncio.shield(making)
    except asyncio.CancelledError:
        await tidy(undo_it)
        raise


_starting = threading.Lock()


@functools.cache
def _background(pid: int) -> asyncio.AbstractEventLoop:
    """A forked process has the loop and not its thread, and so makes its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="coppice", daemon=True).start()

    async def finish() -> None:
        if unfinished := [task for task in asyncio.all_tasks() if task.cancelling() or task in _tidying]:
            await asyncio.wait(unfinished, timeout=TIDY_SECONDS)
        await loop.shutdown_asyncgens()

    atexit.register(lambda: os.getpid() == pid and asyncio.run_coroutine_threadsafe(finish(), loop).result())
    return loop


def block_on(call: Coroutine[Any, Any, T]) -> T:
    with _starting:
        loop = _background(os.getpid())
    future = asyncio.run_coroutine_threadsafe(call, loop)
    try:
        return future.result()
    finally:
        # As after Ctrl-C.
        future.cancel()


def leave_running(job: Callable[[], Awaitable[object]]) -> None:
    """For a finalizer, which can run on the loop's own thread and so cannot wait. The process's end waits for it."""
    asyncio.run_coroutine_threadsafe(tidy(job), _background(os.getpid()))
