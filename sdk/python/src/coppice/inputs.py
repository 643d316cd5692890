"""The shapes of what calls take. The keys are the REST API's, and the server checks them."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

LocalPath = str | PathLike[str]


class Rule(TypedDict, total=False):
    host: str
    ports: list[int]
    all_ports: bool
    methods: list[str]
    paths: list[str]
    secret: str
    effect: Literal["read", "idempotent", "compensatable", "irreversible"]
    public_only: bool
    tool: str
    args: dict[str, dict[str, Any]]
    approval: bool
    marks: list[str]
    meter: bool
    declared_headers: list[str]


class Budget(TypedDict, total=False):
    requests: int
    tokens: int
    usd: str
    irreversible: int


class Grant(TypedDict, total=False):
    """What a sandbox may do outside itself. With no entries, nothing leaves."""

    goal: str
    expires: str
    allow: list[Rule]
    deny: list[Rule]
    require: list[Rule]
    budget: Budget
    history: list[dict[str, Any]]
    headers: list[dict[str, Any]]
    limits: dict[str, int]
    approval_timeout: str


class Shape(TypedDict, total=False):
    cpus: int | None
    memory_bytes: int | None
    disk_bytes: int | None


class CreateOptions(Shape, total=False):
    template: str | None
    image: str | None
    snapshot: str | None
    name: str | None
    ttl_seconds: int | None
    on_expiry: Literal["pause", "pause_disk", "delete"] | None
    paused_ttl_seconds: int | None
    env: dict[str, str] | None
    labels: dict[str, str] | None
    grant: Grant | None
    parent: str | None
    volumes: list[dict[str, Any]] | None
    cold_boot: bool
    traffic: dict[str, Any] | None
    placement: dict[str, Any] | None
    turn_snapshots: bool
    step_cache: str | None
    download_cache: bool
    record: bool
    reproducible: dict[str, Any] | None


class ForkOptions(TypedDict, total=False):
    grant: Grant | None
    ttl_seconds: int | None
    speculative: bool


class CommandOptions(TypedDict, total=False):
    env: dict[str, str] | None
    user: str | None
    workdir: str | None
    timeout: float | None
    """In seconds. The command and all its descendants are then killed."""


class TaskOptions(CommandOptions, total=False):
    sandbox: CreateOptions | None
    count: int
    priority: int
    deadline_seconds: int | None
    after: list[str]
    collect: list[str]
    max_attempts: int | None


def command_fields(command: str | Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """As the API takes them."""
    fields = {**options, "argv": ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)}
    timeout = fields.pop("timeout", None)
    return fields if timeout is None else fields | {"timeout_ms": math.ceil(timeout * 1000)}


class BuildOptions(Shape, total=False):
    args: dict[str, str] | None
    target: str | None
    no_cache: bool
    grant: Grant | None
    start: list[str] | None
    start_entrypoint: bool
    ready: list[str] | None
    ready_port: int | None
    ready_timeout_seconds: int | None
    timeout_seconds: int | None


def read_text(path: LocalPath) -> str:
    """A file that a user wrote, with or without a byte order mark."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8") from error


def load_grant(path: LocalPath) -> Grant:
    """Reads a grant file, as `coppice create --grant` takes."""
    if not (text := read_text(path)).strip():
        raise ValueError(f"the grant in {path} is empty; to allow nothing, write `allow = []`")
    try:
        return cast(Grant, tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"the grant in {path} is not TOML: {error}") from error
