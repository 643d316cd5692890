"""Coppice's Python client. `Client` blocks, and `AsyncClient` has the same calls for asyncio."""

from .client import AsyncClient
from .errors import CommandError, CoppiceError, NotFoundError, PlatformError
from .inputs import BuildOptions, CommandOptions, CreateOptions, Grant, Rule, load_grant
from .models import Approval, Decision, ExecResult, Exit, Output, ReplayRun, Rollout, SandboxInfo, Snapshot
from .process import AsyncProcess
from .sandbox import AsyncSandbox
from .sync import Client, Process, Sandbox, Task
from .task import AsyncTask

__all__ = [
    "Approval",
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncTask",
    "BuildOptions",
    "Client",
    "CommandError",
    "CommandOptions",
    "CoppiceError",
    "CreateOptions",
    "Decision",
    "ExecResult",
    "Exit",
    "Grant",
    "NotFoundError",
    "Output",
    "PlatformError",
    "Process",
    "ReplayRun",
    "Rollout",
    "Rule",
    "Sandbox",
    "SandboxInfo",
    "Snapshot",
    "Task",
    "load_grant",
]
