"""Inspect's own checks of a sandbox, through `inspect-sandboxes`' E2B provider."""

import pytest
from inspect_ai.util._sandbox.self_check import *
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment as Provider

pytestmark = pytest.mark.anyio

# They fail in the provider, whatever the server does. If one comes to pass, the run fails.
BEYOND_THE_PROVIDER = {
    "test_read_file_not_allowed": "it reads as root",
    "test_write_text_file_without_permissions": "it writes as root",
    "test_write_binary_file_without_permissions": "it writes as root",
    "test_read_file_as_user": "its read_file takes no user",
    "test_write_file_as_user": "its write_file takes no user",
    "test_exec_permission_error": "it returns 126 and raises nothing",
}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def environment():
    await Provider.task_init("check", None)
    environments = await Provider.sample_init("check", None, {})
    yield environments["default"]
    await Provider.sample_cleanup("check", None, environments, False)
    await Provider.task_cleanup("check", None, True)


@pytest.fixture
def sandbox_env(request, environment):
    if reason := BEYOND_THE_PROVIDER.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    return environment
