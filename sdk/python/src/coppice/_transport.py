"""HTTP to the server, and when a failed call is sent again."""

import asyncio
import datetime
import functools
import json
import os
import random
import ssl
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import IO, Any, Literal, Self, TypeVar
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from . import _loops, errors
from .errors import CoppiceError, PlatformError

T = TypeVar("T")
Fields = Mapping[str, Any]

PIECE = 1 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4.0


class _NotSent(PlatformError):
    """The server has not acted on the request, so any call can be sent again."""


class _Patience:
    """With one run of failures."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    async def bear(self, error: CoppiceError, repeatable: bool = True) -> None:
        """Pauses, or raises the error."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        is_safe = repeatable or isinstance(error, _NotSent)
        if not (is_safe and errors.may_pass(error)) or time.monotonic() >= self._deadline:
            raise error
        await asyncio.sleep(self._pause * random.uniform(0.5, 1.5))
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)


def _as_text(value: object) -> str:
    """A path, an instant from a grant file, or anything of ours that has an id."""
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(id := getattr(value, "id", None), str):
        return id
    raise TypeError(f"{value!r:.80} is no text, path, or object with an id")


def route(pattern: str, *names: str) -> str:
    return pattern.format(*(quote(_as_text(name), safe="") for name in names))


def _given(fields: Fields | None) -> dict[str, Any]:
    return {name: value for name, value in (fields or {}).items() if value is not None}


@functools.cache
def _trusting(ca_file: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"{ca_file} cannot be read as PEM certificates: {error}") from error


async def _pieces(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while piece := await asyncio.to_thread(file.read, PIECE):
        yield piece


async def _refusal(response: aiohttp.ClientResponse) -> CoppiceError:
    text = (await response.read()).decode(errors="replace")
    try:
        error = errors.from_json(json.loads(text)["error"], response.status)
    except (ValueError, LookupError, TypeError):
        message = f"{response.url.origin()} answered {response.status}, and not as Coppice does: {text:.200}"
        is_proxy = response.status in (502, 503, 504)
        return PlatformError("unavailable", message) if is_proxy else CoppiceError("bad_reply", message)
    return _NotSent(error.code, error.message) if response.status == 429 else error


@dataclass(frozen=True)
class Transport:
    url: str
    headers: dict[str, str] = field(repr=False)
    ca_file: str | None
    patience: float

    @classmethod
    def configure(
        cls, url: str | None, api_key: str | None, team: str | None, ca_file: str | None, patience: float
    ) -> Self:
        def setting(given: str | None, variable: str) -> str:
            return (given or os.environ.get(variable, "")).strip()

        url, api_key = setting(url, "COPPICE_URL"), setting(api_key, "COPPICE_API_KEY")
        if not url or not api_key:
            raise ValueError('set COPPICE_URL and COPPICE_API_KEY, as `eval "$(coppice env)"` does, or pass both')
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"the server's URL must start with http:// or https://, and is {url!r}")
        headers = {"Authorization": f"Bearer {api_key}"}
        if team := setting(team, "COPPICE_TEAM"):
            headers["Coppice-Team"] = team
        return cls(str(URL(url)).rstrip("/"), headers, setting(ca_file, "COPPICE_CA_FILE") or None, patience)

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, query: Fields | None, data: object = None, key: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One attempt."""
        words = {
            name: json.dumps(it) if isinstance(it, int | float) else _as_text(it) for name, it in _given(query).items()
        }
        url = URL(f"{self.url}/api/v1{path}?{urlencode(words)}", encoded=True)
        headers = self.headers | ({"Idempotency-Key": key} if key else {})
        trust = _trusting(self.ca_file) if self.ca_file else True
        try:
            session = await _loops.session()
            async with session.request(
                method, url, data=data, headers=headers, ssl=trust, allow_redirects=False
            ) as response:
                if response.status >= 300:
                    raise await _refusal(response)
                yield response
        except aiohttp.ClientSSLError as error:
            advice = "if it has an authority of its own, name that in COPPICE_CA_FILE"
            raise CoppiceError("tls_failed", f"no TLS with {self.url}; {advice}: {error}") from error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise _NotSent("unavailable", f"no server answers at {self.url}: {error}") from error
        except aiohttp.ClientError as error:
            raise PlatformError("unavailable", f"the connection to {self.url} broke: {error}") from error

    async def _insist(self, attempt: Callable[[], Awaitable[T]], repeatable: bool = True) -> T:
        patience = _Patience(self.patience)
        while True:
            try:
                return await attempt()
            except CoppiceError as error:
                await patience.bear(error, repeatable)

    async def call(
        self,
        method: str,
        path: str,
        fields: Fields | None = None,
        *,
        query: Fields | None = None,
        raw: IO[bytes] | None = None,
        repeat: Literal["freely", "by_key", "never"] = "freely",
    ) -> Any:
        """`repeat` says what may be done about a call that the server may have acted on."""
        key = uuid.uuid4().hex if repeat == "by_key" else None
        body = fields and json.dumps(_given(fields), default=_as_text).encode()

        async def attempt() -> Any:
            async with self._open(method, path, query, _pieces(raw) if raw else body or None, key) as response:
                return json.loads(await response.read())

        return await self._insist(attempt, repeat != "never")

    async def pages(self, path: str, name: str, query: Fields | None = None) -> list[Any]:
        items, token = [], None
        while True:
            page = await self.call("GET", path, query={**(query or {}), "page_size": 1000, "page_token": token})
            items += page[name]
            if not (token := page.get("next_page_token")):
                return items

    async def download(self, path: str, query: Fields, into: IO[bytes], max_bytes: int | None) -> None:
        async def attempt() -> None:
            into.seek(0)
            into.truncate()
            async with self._open("GET", path, query) as response:
                async for piece in response.content.iter_any():
                    if max_bytes is not None and into.tell() + len(piece) > max_bytes:
                        raise CoppiceError("too_large", f"{query['path']} is over max_bytes, which is {max_bytes}")
                    into.write(piece)

        await self._insist(attempt)
        into.seek(0)

    async def lines(self, path: str, fields: Fields) -> list[Any]:
        """All of a stream that answers a POST and cannot be resumed."""

        async def attempt() -> list[Any]:
            async with self._open("POST", path, None, json.dumps(fields).encode()) as response:
                return [json.loads(line) for line in (await response.read()).splitlines()]

        return await self._insist(attempt, repeatable=False)

    async def follow(self, path: str, offset: int, last: str) -> AsyncGenerator[Any, None]:
        """The lines of a stream, each once, up to the one that has `last`."""
        patience = _Patience(self.patience)
        while True:
            try:
                async with self._open("GET", path, {"offset": offset}) as response:
                    attached = time.monotonic()
                    try:
                        while (text := await response.content.readline()).endswith(b"\n"):
                            line = json.loads(text)
                            if line.get("error"):
                                raise errors.from_json(line["error"])
                            offset, patience = line["next_offset"], _Patience(self.patience)
                            yield line
                            if line.get(last):
                                return
                    finally:
                        # A proxy may cut a silent stream any number of times.
                        if time.monotonic() - attached > _LONGEST_PAUSE:
                            patience = _Patience(self.patience)
                raise PlatformError("unavailable", f"{self.url} broke off a stream")
            except CoppiceError as error:
                await patience.bear(error)
