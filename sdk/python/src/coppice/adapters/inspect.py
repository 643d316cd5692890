"""Inspect's `coppice` sandbox."""

import asyncio
import errno
import hashlib
import os
import posixpath
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from ..client import AsyncClient
from ..errors import CoppiceError, PlatformError
from ..inputs import load_grant
from ..sandbox import AsyncSandbox
from ._as_docker import internet, run
from .inspect_config import CoppiceConfig, settings

__all__ = ["CoppiceConfig", "CoppiceSandboxEnvironment"]

Config = BaseModel | str | None

_LABELS = {"harness": "inspect"}
_ERRNO = {
    "file_not_found": errno.ENOENT,
    "is_a_directory": errno.EISDIR,
    "permission_denied": errno.EACCES,
    "not_executable": errno.EACCES,
}

_built: dict[CoppiceConfig, str] = {}
_live: set["CoppiceSandboxEnvironment"] = set()


@contextmanager
def _as_inspect_errors(path: str) -> Iterator[None]:
    try:
        yield
    except CoppiceError as error:
        if number := _ERRNO.get(error.code):
            raise OSError(number, os.strerror(number), path) from error
        if error.code == "unknown_user":
            raise SandboxUserUnsupportedError(error.message) from error
        if isinstance(error, PlatformError) or error.code.startswith("sandbox_"):
            raise SandboxUnavailableError(str(error)) from error
        raise


async def _template(config: CoppiceConfig) -> str | None:
    if config.dockerfile and config not in _built:
        name = "inspect/" + hashlib.sha256(os.fsencode(os.path.abspath(config.dockerfile))).hexdigest()[:16]
        grant = internet(config.build_grant)
        built = await AsyncClient().build(name, dockerfile=config.dockerfile, context=config.context, grant=grant)
        _built[config] = built.id
    return _built.get(config, config.template)


@sandboxenv(name="coppice")
class CoppiceSandboxEnvironment(SandboxEnvironment):
    def __init__(self, sandbox: AsyncSandbox, config: CoppiceConfig) -> None:
        super().__init__()
        self.sandbox = sandbox
        """For a solver that snapshots, forks or rewinds."""
        self._config = config

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return CoppiceConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        _built.pop(settings(config), None)
        await _template(settings(config))

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        it = settings(config)
        sandbox = await AsyncClient().create(
            template=await _template(it),
            image=it.image,
            snapshot=it.snapshot,
            grant=load_grant(it.grant) if it.grant else internet() if it.internet else {},
            cpus=it.cpus,
            memory_bytes=it.memory_bytes,
            disk_bytes=it.disk_bytes,
            ttl_seconds=it.ttl_seconds,
            on_expiry="delete",
            env=it.env,
            labels=_LABELS,
        )
        _live.add(environment := cls(sandbox, it))
        if it.workdir:
            await run(sandbox, ["/bin/mkdir", "-p", "--", it.workdir], user="0")
        if it.command:
            await sandbox.start(it.command, user=it.user, workdir=it.workdir, await_reader=False)
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        # An interrupted sample's is left to `task_cleanup`, which is not cancelled.
        if not interrupted:
            await asyncio.gather(*(it.as_type(cls)._delete() for it in environments.values()))

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        left = [it for it in _live if it._config == settings(config)]
        if cleanup:
            await asyncio.gather(*(it._delete() for it in left))
        elif left:
            print("Kept until `inspect sandbox cleanup coppice`:", *(it.sandbox.id for it in left))

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        client = AsyncClient()
        for sandbox in [await client.sandbox(id)] if id else await client.sandboxes(_LABELS):
            await sandbox.delete()

    async def _delete(self) -> None:
        await self.sandbox.delete()
        _live.discard(self)

    def _path(self, path: str | None) -> str:
        return posixpath.join(self._config.workdir or "", path or "")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with _as_inspect_errors(cmd[0]):
            ran = await run(
                self.sandbox,
                cmd,
                input,
                max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                raising="not_executable",
                workdir=self._path(cwd) or None,
                env=env,
                user=user or self._config.user,
                timeout=timeout,
            )
        if ran.timed_out:
            raise SandboxTimeoutError(f"Timed out after {timeout} seconds", ran.stdout + ran.stderr, reason="command")
        if ran.truncated:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, ran.stdout + ran.stderr)
        return ExecResult(ran.exit_code == 0, ran.exit_code, ran.stdout, ran.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspect_errors(file):
            await self.sandbox.files.write(self._path(file), contents, user=user or self._config.user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _as_inspect_errors(file):
                content = await self.sandbox.files.read(
                    self._path(file), user=user or self._config.user, max_bytes=most
                )
        except CoppiceError as error:
            if error.code == "too_large":
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
            raise
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = ["coppice", "shell", *(["--user", user] if user else []), self.sandbox.id]
        return SandboxConnection(type="coppice", command=shlex.join(words))
