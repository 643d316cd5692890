"""The official MCP client. Reads a URL and perhaps a key, and prints as JSON what it was offered and answered."""

import asyncio
import json

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

CALLS = [
    ("git.git_log", {"repo_path": "/home/user/repo"}),
    ("git.git_log", {"repo_path": "/etc"}),
    ("git.git_reset", {"repo_path": "/home/user/repo"}),
]


async def main(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=300) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        tools = sorted(tool.name for tool in (await client.list_tools()).tools)
        results = [await client.call_tool(name, arguments) for name, arguments in CALLS]
    results = [{"is_error": result.is_error, "text": result.content[0].text} for result in results]
    print(json.dumps({"tools": tools, "results": results}))


asyncio.run(main(*input().split()))
