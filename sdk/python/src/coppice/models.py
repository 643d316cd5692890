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


class Snapshot(Message):
    id: str
    name: str | None = None
    parent: str | None = None
    sandbox: str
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
