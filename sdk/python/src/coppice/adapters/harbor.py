"""Harbor's environment: `harbor run --env coppice.adapters.harbor:CoppiceEnvironment`."""

import contextlib
import hashlib
import math
from pathlib import Path
from typing import Any

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.compose_service_ops import ComposeServiceOpsMixin, ComposeServiceTransport
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from ..client import AsyncClient
from ..errors import NotFoundError
from ..inputs import Grant
from ..models import Template
from ..sandbox import AsyncSandbox
from ._as_docker import TTL_SECONDS, internet
from .harbor_guest import Compose, Machine


class CoppiceOptions(EnvironmentOptions):
    public_grant: Path | None = Field(None, description="A grant file that stands for all public hosts.")
    compose_template: str = Field("docker", description="The template that runs Compose tasks.")
    ttl_seconds: int = Field(TTL_SECONDS, description="When a sandbox is removed, if Harbor has not done so.")


class CoppiceEnvironment(ComposeServiceOpsMixin, BaseEnvironment):
    options_model = CoppiceOptions
    options: CoppiceOptions
    sandbox: AsyncSandbox | None = None
    _guest: Machine | Compose

    @staticmethod
    def type() -> str:
        return "coppice"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        internet(cls._parse_options_model(CoppiceOptions, kwargs).public_grant)
        AsyncClient()

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, memory_request=True)

    @property
    def _uses_compose(self) -> bool:
        return (self.environment_dir / definition.COMPOSE_FILE_NAME).exists() or bool(self.extra_docker_compose_paths)

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def _grant(self, policy: NetworkPolicy) -> Grant:
        if policy.network_mode == NetworkMode.PUBLIC:
            return internet(self.options.public_grant)
        return {"allow": [{"host": host, "all_ports": True} for host in policy.allowed_hosts]}

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._guest.sandbox.set_grant(self._grant(network_policy))

    async def _template(self, client: AsyncClient, image: str | None, force_build: bool) -> Template:
        name = "harbor/" + hashlib.sha256(f"{self.environment_id} {image}".encode()).hexdigest()[:32]
        if not force_build:
            with contextlib.suppress(NotFoundError):
                return await client.template(name)
        if image:
            return await client.build(name, image=image, on_log=self.logger.debug)
        dockerfile, grant = self.environment_dir / definition.DOCKERFILE_NAME, internet(self.options.public_grant)
        return await client.build(name, dockerfile=dockerfile, grant=grant, on_log=self.logger.debug)

    async def start(self, force_build: bool) -> None:
        client, image = AsyncClient(), self.task_env_config.docker_image
        if not definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            image = None
        template = None if self._uses_compose else await self._template(client, image, force_build)
        cpus, memory, storage = self._effective_cpus, self._effective_memory_mb, self._effective_storage_mb
        self.sandbox = await client.create(
            template=template.id if template else self.options.compose_template,
            cpus=math.ceil(cpus) if cpus else None,
            memory_bytes=memory << 20 if memory else None,
            # In Docker, the image does not count as storage.
            disk_bytes=(storage << 20) + (template.least_disk_bytes if template else 8 << 30) if storage else None,
            env=self._startup_env() if template else None,
            grant=self._grant(self.network_policy) if template else internet(self.options.public_grant),
            ttl_seconds=self.options.ttl_seconds,
            on_expiry="delete",
            labels={"harness": "harbor"},
        )
        if template:
            self._guest = Machine(self.sandbox)
        else:
            self._guest = compose = Compose(self.sandbox, self)
            await compose.make(image)
            await self._apply_network_policy(self.network_policy)
            await compose.start()
        if workdir := self.task_env_config.workdir:
            await self._guest.exec(self._ensure_dirs_command([workdir], chmod=False), user="root")
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """One that is not deleted is paused."""
        if self.sandbox:
            await (self.sandbox.delete() if delete else self.sandbox.pause())
            self.sandbox = None

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd = cwd or self.task_env_config.workdir
        return await self._guest.exec(command, cwd, self._merge_env(env), timeout_sec, self._resolve_user(user))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._guest.upload_file(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._guest.upload_dir(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._guest.download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._guest.download_dir(source_dir, target_dir)

    def _compose_service_transport(self, service: str | None) -> ComposeServiceTransport:
        if not isinstance(self._guest, Compose):
            raise self._compose_unsupported(service)
        return self._guest
