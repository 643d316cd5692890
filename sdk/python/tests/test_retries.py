"""Calls through a relay that breaks connections after the server has acted."""

import asyncio
import contextlib
import os
from urllib.parse import urlsplit

import pytest
from coppice import AsyncClient, PlatformError

pytestmark = pytest.mark.anyio


class Relay:
    """It loses the next `losses` replies, and ends each connection once it has passed back `most` bytes."""

    losses, most, broken = 0, 1 << 40, 0

    async def carry(self, reader, writer):
        server = urlsplit(os.environ["COPPICE_URL"])
        replies, requests = await asyncio.open_connection(server.hostname, server.port)

        async def ask():
            while data := await reader.read(1 << 16):
                requests.write(data)
            requests.close()

        asking, passed = asyncio.create_task(ask()), 0
        with contextlib.closing(writer), contextlib.closing(requests):
            while data := await replies.read(1 << 16):
                if self.losses or (passed := passed + len(data)) > self.most:
                    self.losses, self.broken = max(self.losses - 1, 0), self.broken + 1
                    break
                writer.write(data)
        asking.cancel()


@pytest.fixture
async def relay():
    relay = Relay()
    server = await asyncio.start_server(relay.carry, "127.0.0.1", 0)
    relay.client = AsyncClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    yield relay
    server.close()


async def test_a_call_whose_reply_is_lost_acts_once(relay):
    relay.losses = 2
    async with await relay.client.create(labels={"case": "lost"}) as sandbox:
        assert [it.id for it in await relay.client.sandboxes({"case": "lost"})] == [sandbox.id]
        relay.losses = 2
        process = await sandbox.start("echo ran >> log; cat >> log", stdin=True)
        relay.losses = 2
        await process.write("fed\n", close=True)
        await process.wait()
        assert await sandbox.files.read("log") == b"ran\nfed\n"
        relay.losses = 2
        await sandbox.snapshot()
        assert len(await relay.client.snapshots(sandbox.id)) == 1
        assert relay.broken == 8

        relay.losses = 1
        with pytest.raises(PlatformError):
            await process.signal(10)


async def test_a_stream_goes_on_where_it_broke(relay, sandbox):
    through = await relay.client.sandbox(sandbox.id)
    relay.most = 500_000
    ran = await through.exec("seq 400000")
    assert ran.stdout == "".join(f"{number}\n" for number in range(1, 400001))
    assert relay.broken >= 4 and not ran.truncated


async def test_patience_ends():
    with pytest.raises(PlatformError, match="no server answers"):
        await AsyncClient("http://127.0.0.1:1", patience=0.3).create()
