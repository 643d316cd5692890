"""The same calls for code that blocks. They run on one background loop, which any number of threads can share."""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from ._loops import block_on
from .client import AsyncClient
from .files import AsyncFiles
from .inputs import CommandOptions, CreateOptions, ForkOptions, TaskOptions
from .models import Exit, Output, Rollout, SandboxInfo, TaskInfo
from .process import AsyncProcess
from .sandbox import AsyncSandbox
from .task import AsyncTask

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")


class _Facade(Generic[A]):
    def __init__(self, aio: A) -> None:
        self.aio = aio
        """The same thing, for asyncio."""


def _blocking(method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]]) -> Callable[Concatenate[_Facade[A], P], R]:
    def call(self: _Facade[A], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return block_on(method(self.aio, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def _each(items: AsyncIterator[R]) -> Iterator[R]:
    """If this is dropped early, the loop closes the generator."""

    async def next_item() -> R | None:
        return await anext(items, None)

    while item := block_on(next_item()):
        yield item


class Process(_Facade[AsyncProcess]):
    wait = _blocking(AsyncProcess.wait)
    write = _blocking(AsyncProcess.write)
    signal = _blocking(AsyncProcess.signal)
    kill = _blocking(AsyncProcess.kill)
    resize = _blocking(AsyncProcess.resize)

    @property
    def id(self) -> str:
        return self.aio.id

    @property
    def offset(self) -> int:
        return self.aio.offset

    @property
    def lost_bytes(self) -> int:
        return self.aio.lost_bytes

    @property
    def exit(self) -> Exit | None:
        return self.aio.exit

    def output(self) -> Iterator[Output]:
        """What has not been read yet, as it comes, until the process ends."""
        return _each(self.aio.output())


class Task(_Facade[AsyncTask]):
    refresh = _blocking(AsyncTask.refresh)
    cancel = _blocking(AsyncTask.cancel)
    wait = _blocking(AsyncTask.wait)
    read = _blocking(AsyncTask.read)

    @property
    def id(self) -> str:
        return self.aio.id

    @property
    def info(self) -> TaskInfo:
        return self.aio.info

    def results(self) -> Iterator[Rollout]:
        """Each rollout as it ends."""
        return _each(self.aio.results())


class Files(_Facade[AsyncFiles]):
    read = _blocking(AsyncFiles.read)
    read_text = _blocking(AsyncFiles.read_text)
    write = _blocking(AsyncFiles.write)
    upload = _blocking(AsyncFiles.upload)
    download = _blocking(AsyncFiles.download)
    upload_dir = _blocking(AsyncFiles.upload_dir)
    download_dir = _blocking(AsyncFiles.download_dir)


class Sandbox(_Facade[AsyncSandbox]):
    """`with` deletes it at the end of the block."""

    refresh = _blocking(AsyncSandbox.refresh)
    set_ttl = _blocking(AsyncSandbox.set_ttl)
    pause = _blocking(AsyncSandbox.pause)
    resume = _blocking(AsyncSandbox.resume)
    delete = _blocking(AsyncSandbox.delete)
    expose = _blocking(AsyncSandbox.expose)
    exec = _blocking(AsyncSandbox.exec)
    processes = _blocking(AsyncSandbox.processes)
    snapshot = _blocking(AsyncSandbox.snapshot)
    rewind = _blocking(AsyncSandbox.rewind)
    commit = _blocking(AsyncSandbox.commit)
    grant = _blocking(AsyncSandbox.grant)
    set_grant = _blocking(AsyncSandbox.set_grant)
    revoke_grant = _blocking(AsyncSandbox.revoke_grant)
    check_grant = _blocking(AsyncSandbox.check_grant)
    budget = _blocking(AsyncSandbox.budget)
    decisions = _blocking(AsyncSandbox.decisions)

    @property
    def id(self) -> str:
        return self.aio.id

    @property
    def info(self) -> SandboxInfo:
        return self.aio.info

    @property
    def files(self) -> Files:
        return Files(self.aio.files)

    def __repr__(self) -> str:
        return repr(self.aio)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        block_on(self.aio.__aexit__(kind))

    def start(
        self,
        command: str | Sequence[str],
        *,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        await_reader: bool = True,
        **options: Unpack[CommandOptions],
    ) -> Process:
        return Process(
            block_on(self.aio.start(command, stdin=stdin, terminal=terminal, await_reader=await_reader, **options))
        )

    def attach(self, process: str, *, offset: int = 0) -> Process:
        return Process(self.aio.attach(process, offset=offset))

    def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> list["Sandbox"]:
        return [Sandbox(fork) for fork in block_on(self.aio.fork(count, **options))]


class Client(_Facade[AsyncClient]):
    """It takes what `AsyncClient` does, and needs no closing."""

    snapshots = _blocking(AsyncClient.snapshots)
    delete_snapshot = _blocking(AsyncClient.delete_snapshot)
    diff = _blocking(AsyncClient.diff)
    template = _blocking(AsyncClient.template)
    build = _blocking(AsyncClient.build)
    approvals = _blocking(AsyncClient.approvals)
    approval = _blocking(AsyncClient.approval)
    approve = _blocking(AsyncClient.approve)
    deny = _blocking(AsyncClient.deny)
    replay = _blocking(AsyncClient.replay)
    request = _blocking(AsyncClient.request)

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        team: str | None = None,
        ca_file: str | None = None,
        patience: float = 120,
    ) -> None:
        super().__init__(AsyncClient(url, api_key, team=team, ca_file=ca_file, patience=patience))

    def create(self, **options: Unpack[CreateOptions]) -> Sandbox:
        return Sandbox(block_on(self.aio.create(**options)))

    def sandbox(self, id_or_name: str) -> Sandbox:
        return Sandbox(block_on(self.aio.sandbox(id_or_name)))

    def sandboxes(self, labels: Mapping[str, str] | None = None) -> list[Sandbox]:
        return [Sandbox(found) for found in block_on(self.aio.sandboxes(labels))]

    def submit(self, command: str | Sequence[str], **options: Unpack[TaskOptions]) -> Task:
        return Task(block_on(self.aio.submit(command, **options)))

    def task(self, id: str) -> Task:
        return Task(block_on(self.aio.task(id)))
