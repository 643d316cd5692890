"""What an Inspect task can say about its sandbox: Coppice's own settings, a Dockerfile or a Compose file."""

import math
import os
import re
import shlex
from pathlib import Path

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile, parse_compose_yaml
from pydantic import BaseModel, ConfigDict

from ._as_docker import TTL_SECONDS

_HONOURED = {"image", "build", "command", "working_dir", "environment", "user", "network_mode", "cpus", "mem_limit"}
_NEEDLESS = {"init", "tty", "stdin_open", "stop_grace_period", "pull_policy", "platform", "x_default"}


class CoppiceConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    template: str | None = None
    image: str | None = None
    snapshot: str | None = None
    dockerfile: str | None = None
    context: str | None = None
    grant: str | None = None
    """A grant file. With none, and without `internet`, nothing leaves."""
    internet: bool = False
    build_grant: str | None = None
    """A grant file for the Dockerfile's steps, which otherwise reach all public hosts."""
    cpus: int | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    ttl_seconds: int = TTL_SECONDS
    env: dict[str, str] = {}
    user: str | None = None
    workdir: str | None = None
    command: list[str] | None = None
    """It is started in each sandbox, and not waited for."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


def _bytes(size: str) -> int:
    if not (parts := re.fullmatch(r"(\d+\.?\d*) ?([kmg]?)i?b?", size.lower())):
        raise ValueError(f"mem_limit must be a size such as 2g, and is {size!r}")
    return int(float(parts[1]) * (1 << {"": 0, "k": 10, "m": 20, "g": 30}[parts[2]]))


def _of_compose(compose: ComposeConfig, folder: Path) -> CoppiceConfig:
    if len(compose.services) != 1:
        raise ValueError(f"Coppice runs a Compose file of one service, and this has {len(compose.services)}")
    [service] = compose.services.values()
    if others := sorted(service.model_fields_set - _HONOURED - _NEEDLESS - service.extensions.keys()):
        raise ValueError(f"Coppice cannot honour {', '.join(others)} in a Compose file; use a CoppiceConfig")
    if "$" in service.model_dump_json(include=_HONOURED):
        raise ValueError("Coppice does not fill in the variables of a Compose file; use a CoppiceConfig")
    if service.network_mode not in (None, "none", "bridge"):
        raise ValueError(f"network_mode must be none or bridge, and is {service.network_mode!r}")

    context = dockerfile = None
    if build := service.build:
        directory, name = (build, None) if isinstance(build, str) else (build.context, build.dockerfile)
        context = folder / (directory or ".")
        dockerfile = context / (name or "Dockerfile")
    env = service.environment or {}
    if isinstance(env, list):
        env = {name: value if sign else None for name, sign, value in (it.partition("=") for it in env)}
    inherited = {name: os.environ[name] for name in env if name in os.environ}
    return CoppiceConfig(
        image=None if build else service.image,
        dockerfile=str(dockerfile) if build else None,
        context=str(context) if build else None,
        internet=service.network_mode != "none",
        cpus=math.ceil(service.cpus) if service.cpus else None,
        memory_bytes=_bytes(service.mem_limit) if service.mem_limit else None,
        env=inherited | {name: value for name, value in env.items() if value is not None},
        user=service.user,
        workdir=service.working_dir,
        command=shlex.split(service.command) if isinstance(service.command, str) else service.command,
    )


def settings(config: BaseModel | str | None) -> CoppiceConfig:
    if config is None or isinstance(config, CoppiceConfig):
        return config or CoppiceConfig()
    if isinstance(config, ComposeConfig):
        return _of_compose(config, Path())
    if is_dockerfile(config):
        return CoppiceConfig(dockerfile=config)
    if is_compose_yaml(config):
        return _of_compose(parse_compose_yaml(config), Path(config).parent)
    raise ValueError(f"Coppice takes a CoppiceConfig, a Dockerfile or a compose.yaml, and was given {config!r}")
