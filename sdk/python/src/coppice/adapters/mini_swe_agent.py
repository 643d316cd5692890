"""mini-swe-agent's environment. Run as a module, it is `mini-extra` with this in the place of Docker."""

import atexit
import os
import weakref
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from .._loops import block_on, leave_running
from ..inputs import load_grant
from ..sync import Client
from ._as_docker import TTL_SECONDS, run

_DONE = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_WITH_STDERR = ["/bin/sh", "-c", 'exec "$@" 2>&1', "sh"]


class CoppiceEnvironmentConfig(BaseModel):
    template: str | None = None
    image: str | None = None
    snapshot: str | None = None
    grant: str | None = None
    """A grant file. With none, nothing leaves."""
    cpus: int | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    ttl_seconds: int = TTL_SECONDS
    cwd: str = ""
    user: str | None = None
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: int = 30
    interpreter: list[str] = ["bash", "-lc"]


class CoppiceEnvironment:
    def __init__(self, **settings: Any) -> None:
        self.config = it = CoppiceEnvironmentConfig(**settings)
        self.sandbox = Client().create(
            template=it.template,
            image=it.image,
            snapshot=it.snapshot,
            grant=load_grant(it.grant) if it.grant else {},
            cpus=it.cpus,
            memory_bytes=it.memory_bytes,
            disk_bytes=it.disk_bytes,
            ttl_seconds=it.ttl_seconds,
            on_expiry="delete",
            labels={"harness": "mini-swe-agent"},
        )
        # Its runners never call `cleanup`. At exit, this must come before the loop's own end.
        self._removal = weakref.finalize(self, leave_running, self.sandbox.aio.delete)
        atexit.register(self._removal)
        facts = self.sandbox.exec("for flag in s n r v m; do uname -$flag; done").stdout.splitlines()
        self._uname = dict(zip(["system", "node", "release", "version", "machine"], facts))

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        it, timeout = self.config, timeout or self.config.timeout
        env = {name: os.environ[name] for name in it.forward_env if name in os.environ} | it.env
        argv = [*_WITH_STDERR, *it.interpreter, action.get("command", "")]
        ran = block_on(run(self.sandbox.aio, argv, env=env, user=it.user, workdir=cwd or it.cwd, timeout=timeout))
        output = ran.stdout + ran.stderr
        if ran.timed_out:
            return {"output": output, "returncode": -1, "exception_info": f"Timed out after {timeout} seconds"}
        first, _, rest = output.lstrip().partition("\n")
        if first.strip() == _DONE and ran.exit_code == 0:
            raise Submitted(
                {"role": "exit", "content": rest, "extra": {"exit_status": "Submitted", "submission": rest}}
            )
        return {"output": output, "returncode": ran.exit_code, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return self.config.model_dump() | self._uname | more

    def serialize(self) -> dict[str, Any]:
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": _NAME}
        return {"info": {"config": config, "sandbox": self.sandbox.id}}

    def cleanup(self) -> None:
        if self._removal.detach():
            self.sandbox.delete()


_NAME = "coppice.adapters.mini_swe_agent.CoppiceEnvironment"

if __name__ == "__main__":
    from minisweagent.environments import _ENVIRONMENT_MAPPING
    from minisweagent.run.utilities.mini_extra import main

    # The SWE-bench runner gives an instance's image only to the environments that it knows by name.
    _ENVIRONMENT_MAPPING["docker"] = _NAME
    main()  # type: ignore[no-untyped-call]
