"""`coppice mcp`, through the official client."""

import asyncio
import os

import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

pytestmark = pytest.mark.anyio


def connect(*flags):
    command = StdioServerParameters(command=os.environ["COPPICE"], args=["mcp", *flags], env=dict(os.environ))
    return Client(stdio_client(command))


async def use(agent, tool, **arguments):
    result = await agent.call_tool(tool, arguments)
    return result.structured_content["error"]["code"] if result.is_error else result.structured_content


async def test_an_agent_works_under_the_grant_that_it_was_given(client, sandbox):
    async with connect("--allow", "api.test", "--max-sandboxes", "2") as agent:
        assert {"exec", "fork", "rewind"} < {it.name for it in (await agent.list_tools()).tools}
        assert await use(agent, "create_sandbox", grant={"allow": [{"host": "public"}]}) == "invalid_argument"
        own = await use(agent, "create_sandbox")
        await use(agent, "write_file", **own, path="note", content="é")
        saved = await use(agent, "snapshot", **own)
        ran = await use(agent, "exec", **own, command="rm note; curl -s -d x api.test/by-mcp; curl -s other.test")
        assert (ran["stdout"], ran["exit_code"]) == ("hello", 6)
        diff = await use(agent, "diff", before=saved["snapshot"], after=own["sandbox"], path="/home/user")
        assert "/home/user/note" in [it["path"] for it in diff["changes"]]

        assert await use(agent, "fork", **own, count=2) == "quota_exceeded"
        [fork] = (await use(agent, "fork", **own))["sandboxes"]
        assert [it["path"] for it in (await use(agent, "rewind", **own, **saved))["effects_not_undone"]] == ["/by-mcp"]
        assert await use(agent, "read_file", **own, path="note") == {"content": "é"}
        assert await use(agent, "read_file", sandbox=fork, path="note") == "file_not_found"
        assert await use(agent, "read_file", **own, path="/bin/bash") == "invalid_argument"
        long = (await use(agent, "exec", **own, command="seq 100000"))["stdout"]
        assert long.startswith("1\n") and long.endswith("\n100000\n") and "left out" in long and len(long) < 33000

        assert await use(agent, "exec", sandbox=sandbox.id, command="true") == "sandbox_not_found"
        await use(agent, "delete_sandbox", sandbox=fork)
        assert [it["sandbox"] for it in (await use(agent, "list_sandboxes"))["sandboxes"]] == [own["sandbox"]]
    async with asyncio.timeout(100):
        while len(await client.aio.sandboxes()) > 1 or saved["snapshot"] in str(await client.aio.snapshots()):
            await asyncio.sleep(0.1)


async def test_a_lent_sandbox_is_used_and_stays(sandbox):
    async with connect("--sandbox", sandbox.id) as agent:
        await use(agent, "exec", sandbox=sandbox.id, command="echo visited > mark")
        assert await use(agent, "delete_sandbox", sandbox=sandbox.id) == "permission_denied"
    assert await sandbox.aio.files.read("mark") == b"visited\n"
