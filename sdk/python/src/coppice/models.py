"""What calls return. Any other field of the API's message can be read too, without a type."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from .errors import CommandError


class Message(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)


class Fault(Message):
    code: str
    message: str


class SandboxInfo(Message):
    id: str
    name: str | None = None
    state: str
    error: Fault | None = None
    template: str
    cpus: int
    memory_bytes: int
    disk_bytes: int
    labels: dict[str, str]
    generation: int
    snapshot: str | None = None
    created_at: datetime
    expires_at: datetime | None = None
    history: list[str]
    branch: str | None = None
    activity: str | None = None
    step_cache: str | None = None
    turns: int = 0


class Snapshot(Message):
    id: str
    name: str | None = None
    parent: str | None = None
    sandbox: str
    turn: int | None = None
    durable: bool
    stored_bytes: int
    created_at: datetime


class Template(Message):
    id: str
    names: list[str]
    user: str
    workdir: str | None = None
    least_disk_bytes: int


class Change(Message):
    kind: str
    path: str
    file_type: str


class Diff(Message):
    changes: list[Change]
    truncated: bool


class Decision(Message):
    id: str
    time: datetime
    kind: str
    verdict: str
    reason: str
    host: str
    method: str | None = None
    path: str | None = None
    tool: str | None = None
    effect: str | None = None
    outcome: str | None = None


class Verdict(Message):
    verdict: str
    reason: str
    message: str


class Account(Message):
    holder: str
    limit: dict[str, Any]
    spent: dict[str, Any]


class Approval(Message):
    id: str
    state: str
    holder: str
    digest: str
    summary: str
    effect: str
    deadline: datetime
    intent: str | None = None
    request: dict[str, Any] | None = None
    """The exact request. Lists leave it out."""
    outcome: str | None = None


class Commit(Message):
    released: list[Approval]
    abandoned: list[str]


class Exposure(Message):
    url: str
    public: bool
    token: str | None = None


class Exit(Message):
    exit_code: int
    """The exit status, 128 plus the signal, or 124 after a timeout."""
    signal: int | None = None
    timed_out: bool
    out_of_memory: bool


class ProcessInfo(Message):
    id: str
    pid: int
    argv: list[str]
    exit: Exit | None = None


@dataclass(frozen=True)
class Output:
    """A piece of what a process wrote. It can end inside a line or a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class ExecResult:
    exit_code: int
    timed_out: bool
    out_of_memory: bool
    truncated: bool
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    cached: bool = False
    """It did not run, and this is from the step cache."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> Self:
        """Raises `CommandError` unless the command exited with 0."""
        if self.exit_code != 0:
            raise CommandError(self)
        return self


class TaskInfo(Message):
    id: str
    state: str
    count: int
    ended: int
    succeeded: int
    problem: Fault | None = None


class Result(Message):
    exit_code: int
    stdout: str
    stderr: str
    truncated: bool
    timed_out: bool
    out_of_memory: bool


class Resources(Message):
    seconds: float
    cpu_seconds: float
    peak_memory_bytes: int


class Collected(Message):
    path: str
    size_bytes: int
    is_archive: bool
    error: Fault | None = None


class Rollout(Message):
    index: int
    state: str
    """`exited`, or `failed` by its own fault. Do not score any other: `lost`, `cancelled`, `expired` or `skipped`."""
    result: Result | None = None
    cause: Fault | None = None
    attempts: int
    sandbox: str | None = None
    resources: Resources | None = None
    files: list[Collected]


class Divergence(Message):
    step: int
    description: str
    kind: str
    recorded: str
    replayed: str


class ReplayRun(Message):
    run: int
    divergence: Divergence | None = None
    variation: Divergence | None = None
    varied: int
    verdict: str | None = None
