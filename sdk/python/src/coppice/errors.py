"""What a call can raise."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .models import ExecResult

# An error inside a stream has a code and no status, so the code decides its class.
_PASSING = {"overloaded", "no_room", "rate_limited", "store_failed", "vmm_failed", "unavailable", "guest_unresponsive"}
_LASTING = {"internal", "snapshot_damaged", "volume_not_saved", "vmm_died", "pager_died", "node_lost", "sandbox_lost"}


class CoppiceError(Exception):
    """A call failed. `code` is the API's reason code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class NotFoundError(CoppiceError):
    """There is no such sandbox, snapshot, file or other thing."""


class PlatformError(CoppiceError):
    """The fault is Coppice's or the network's, and neither the request's nor the guest's."""


class CommandError(Exception):
    """From `ExecResult.check`."""

    def __init__(self, result: "ExecResult") -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        end = "timed out" if self.result.timed_out else f"exited with {self.result.exit_code}"
        return f"the command {end}: {(self.result.stderr or self.result.stdout)[-2000:]}"


def from_json(error: Mapping[str, Any], status: int = 0) -> CoppiceError:
    code, message = error["code"], error["message"]
    if status >= 500 or code in _PASSING | _LASTING:
        return PlatformError(code, message)
    return (NotFoundError if code.endswith("_not_found") else CoppiceError)(code, message)


def may_pass(error: CoppiceError) -> bool:
    return error.code in _PASSING or error.code == "sandbox_starting"
