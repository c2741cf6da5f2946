"""The order in which a server's commands reach an engine that reads slowly."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
import uvloop

from headrace.engine.process import Abort, Add, Command, Decline
from headrace.messages import Request, Source
from headrace.server.engine_client import EngineClient
from headrace.server.generation import Generation
from headrace.wire import Channel

LARGE_IDS = range(100)
SMALL_ID = 100
SOURCE = Source("127.0.0.1", 1, "a lease")


def generation_of(ids, prompt_bytes, source=None):
    generation = Generation(n=len(ids), streamed=False)
    requests = [Request(request_id, bytes(prompt_bytes), 1, source=source) for request_id in ids]
    generation.add([SimpleNamespace(request=request) for request in requests])
    return generation


@pytest.fixture
def engine_end():
    """Runs `act(client, read_until)`, where the latter reads as the engine does, up to a command."""
    ours, theirs = socket.socketpair()
    theirs.settimeout(60)
    channel = Channel(theirs, Command)

    async def read_until(is_last):
        commands = [await asyncio.to_thread(channel.receive)]
        while not is_last(commands[-1]):
            commands.append(await asyncio.to_thread(channel.receive))
        return commands

    async def run(act):
        metrics = SimpleNamespace(finished=lambda *_: None)
        client = EngineClient(SimpleNamespace(connection=ours), metrics, timeout=3600)
        await client.connect()
        try:
            await act(client, read_until)
        finally:
            client.close()

    with theirs:
        yield lambda act: uvloop.run(run(act))


def test_a_small_request_overtakes_a_large_one_which_still_arrives_whole(engine_end):
    async def act(client, read_until):
        with client.running(generation_of(LARGE_IDS, 2**18)), client.running(generation_of([SMALL_ID], 4)):
            ids = [add.request.id for add in await read_until(lambda add: add.request.id == LARGE_IDS[-1])]
        assert ids.index(SMALL_ID) < 10 and sorted(ids) == [*LARGE_IDS, SMALL_ID]

    engine_end(act)


def test_an_abort_drops_what_was_not_sent_and_frees_its_lease(engine_end):
    async def act(client, read_until):
        with client.running(generation_of(LARGE_IDS, 2**18)), client.running(generation_of([SMALL_ID], 4, SOURCE)):
            pass
        *adds, decline, abort = await read_until(lambda command: isinstance(command, Abort))
        assert 0 < len(adds) < 10 and all(isinstance(add, Add) for add in adds)
        assert (decline, abort) == (Decline(SOURCE), Abort([add.request.id for add in adds]))

    engine_end(act)
