"""Where a Harbor task's commands run: in the sandbox itself, or in the containers that Compose starts in it."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.definition import COMPOSE_FILE_NAME, DOCKERFILE_NAME
from harbor.environments.dind_compose import DinDComposeOps
from harbor.environments.docker import self_bind_mount
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars

from ..inputs import CommandOptions
from ..sandbox import AsyncSandbox
from ._as_docker import run

_PROJECT, _FOLDER = "task", "/harbor"
_CONTEXT = f"{_FOLDER}/environment"
# The agent chooses what is there, and it goes to the harness's disk.
_MAX_DOWNLOAD = 4 << 30


async def _run(sandbox: AsyncSandbox, argv: Sequence[str], **options: Unpack[CommandOptions]) -> ExecResult:
    ran = await run(sandbox, argv, **options)
    if ran.timed_out:
        raise RuntimeError(f"Command timed out after {options['timeout']} seconds")
    return ExecResult(stdout=ran.stdout, stderr=ran.stderr, return_code=ran.exit_code)


class Machine:
    def __init__(self, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        name = None if user is None else str(user)
        return await _run(self.sandbox, ["bash", "-c", command], workdir=cwd, env=env, timeout=timeout_sec, user=name)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.sandbox.files.upload(source_path, target_path, user="0")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.sandbox.files.upload_dir(source_dir, target_dir, user="0")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.sandbox.files.download(source_path, target_path, user="0", max_bytes=_MAX_DOWNLOAD)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.sandbox.files.download_dir(source_dir, target_dir, user="0", max_bytes=_MAX_DOWNLOAD)


class Compose(DinDComposeOps):
    """It keeps to what Debian's Compose 1.29 has, which is no `cp`, `--wait` or `pull_policy`."""

    _SELF_BIND_LOG_DIRS = True
    _MAIN_LOGIN_SHELL = False

    def __init__(self, sandbox: AsyncSandbox, environment: BaseEnvironment) -> None:
        self.sandbox, self._env, self._host = sandbox, environment, Machine(sandbox)
        self._argv = ["docker", "compose", "--project-name", _PROJECT, "--project-directory", _CONTEXT]
        self._variables: dict[str, str] = {}

    async def _as_root(self, *argv: str) -> str:
        return (await self.sandbox.exec(argv, env=self._variables, user="0")).check().stdout

    async def _add_file(self, content: bytes) -> None:
        path = f"{_FOLDER}/compose-{len(self._argv)}.yaml"
        await self.sandbox.files.write(path, content, user="0")
        self._argv += ["--file", path]

    async def _add_to_main(self, settings: dict[str, Any]) -> None:
        await self._add_file(json.dumps({"services": {MAIN_SERVICE_NAME: settings}}).replace("$", "$$").encode())

    async def make(self, image: str | None) -> None:
        """Pulls and builds, and starts nothing."""
        task, mounts = self._env, [self_bind_mount(it) for it in self._env._mounts if it["type"] == "bind"]
        infrastructure = ComposeInfraEnvVars(
            main_image_name=f"{_PROJECT}-{MAIN_SERVICE_NAME}",
            context_dir=_CONTEXT,
            prebuilt_image_name=image,
            cpus=task._effective_cpus,
            memory=f"{task._effective_memory_mb}M" if task._effective_memory_mb else None,
        )
        self._variables = task._startup_env() | infrastructure.to_env_dict()
        self._variables |= legacy_log_mount_env_vars(mounts, host_value="target")
        for mount in mounts:
            # Compose 1.29 refuses Harbor's SELinux labels, and the guest has no SELinux.
            mount.pop("bind", None)
        await self._as_root("mkdir", "-p", "-m", "777", "--", _CONTEXT, *(it["source"] for it in mounts))
        if task.environment_dir.is_dir():
            await self._host.upload_dir(task.environment_dir, _CONTEXT)

        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
        if image or (task.environment_dir / DOCKERFILE_NAME).exists():
            main |= {"image": image} if image else {"build": {"context": _CONTEXT}}
        await self._add_to_main(main)
        for path in [*task.environment_dir.glob(COMPOSE_FILE_NAME), *task.extra_docker_compose_paths]:
            await self._add_file(path.read_bytes())
        await self._add_to_main({"environment": task._startup_env(), "volumes": mounts})
        await self._as_root(*self._argv, "up", "--no-start")

    async def start(self) -> None:
        await self._as_root(*self._argv, "up", "--detach")
        while await self._as_root("docker", "ps", "--quiet", "--filter", "health=starting"):
            await asyncio.sleep(1)
        if ill := await self._as_root("docker", "ps", "--format", "{{.Names}}", "--filter", "health=unhealthy"):
            raise RuntimeError(f"these containers failed their health checks: {' '.join(ill.split())}")

    async def _container(self, service: str) -> str:
        label = f"label=com.docker.compose.service={service}"
        if not (found := (await self._as_root("docker", "ps", "--all", "--quiet", "--filter", label)).split()):
            raise RuntimeError(f"the task's Compose file has no service {service!r}")
        return found[0]

    async def _compose_exec(self, subcommand: list[str], timeout_sec: int | None = None) -> ExecResult:
        match subcommand:
            case ["exec", "-T", *flags, service, shell, dash_c, command]:
                argv = ["docker", "exec", *flags, await self._container(service), shell, dash_c, command]
            case ["cp", *ends]:
                argv = ["docker", "cp"]
                for end in ends:
                    service, _, path = end.partition(":")
                    argv.append(end if end.startswith("/") else f"{await self._container(service)}:{path}")
            case _:
                argv = self._argv + subcommand
        return await _run(self.sandbox, argv, env=self._variables, timeout=timeout_sec, user="0")

    async def _host_exec(self, command: str, timeout_sec: int | None = None) -> ExecResult:
        return await self._host.exec(command, timeout_sec=timeout_sec, user=0)

    async def _stage_file_to_host(self, source_path: Path | str, host_path: str) -> None:
        await self._host.upload_file(source_path, host_path)

    async def _stage_dir_to_host(self, source_dir: Path | str, host_dir: str) -> None:
        await self._host.upload_dir(source_dir, host_dir)

    async def _fetch_file_from_host(self, host_path: str, target_path: Path | str) -> None:
        await self._host.download_file(host_path, target_path)

    async def _fetch_dir_from_host(self, host_dir: str, target_dir: Path | str) -> None:
        await self._host.download_dir(host_dir, target_dir)
