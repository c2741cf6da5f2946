"""The side channel alone: whom decode dials, what it sends, and when prefill's pages are freed."""

import asyncio
import select
import socket
from contextlib import asynccontextmanager, closing

import msgspec
import pytest

from headrace.messages import Request, Source
from headrace.parallel_config import ParallelConfig
from headrace.transfer import leases
from headrace.transfer.jobs import Endpoint, Offer
from headrace.transfer.leases import Consumer, Producer, Terms
from headrace.transfer.peers import Peers, announce
from headrace.wire import pack

TERMS = Terms(b"fingerprint", "nixl")
OFFER = Offer(ParallelConfig(), [], [3, 4])
CLIENTS_TEXT = "\r\nSET key value\r\n"
REQUEST = Request(7, b"\1\0\0\0", 1, lease=CLIENTS_TEXT, cache_salt=CLIENTS_TEXT)


async def offer_from(address, timeout=60):
    consumer = Consumer(TERMS, timeout)
    consumer.claim(REQUEST, Source(*address, REQUEST.lease))
    with closing(consumer.take(REQUEST.id)) as lease:
        return await lease.offer()


@asynccontextmanager
async def holding():
    """A producer that holds `REQUEST`, its address, and an event that is set when the pages are freed."""
    freed = asyncio.Event()
    with closing(Producer(TERMS, Peers(None), lease_seconds=3600)) as producer:
        address = await producer.listen("127.0.0.1")
        producer.hold(REQUEST, OFFER, freed.set)
        async with asyncio.timeout(60):
            yield producer, address, freed


async def what_a_service_hears(says):
    """For a port that decode may dial, as it may any on a host in `kv_peers`."""
    heard = asyncio.get_running_loop().create_future()

    async def serve(reader, writer):
        writer.write(says)
        heard.set_result(await reader.read())
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as service:
        address = service.sockets[0].getsockname()
        with announce(*address), pytest.raises(OSError):
            await offer_from(address, timeout=0.3)
        return await asyncio.wait_for(heard, 60)


def test_a_loopback_port_that_is_no_prefill_instances_is_not_dialled():
    with socket.create_server(("127.0.0.1", 0)) as service:
        with pytest.raises(ConnectionError, match="no prefill instance is at"):
            asyncio.run(offer_from(service.getsockname()))
        assert select.select([service], [], [], 0)[0] == []


@pytest.mark.parametrize("says", [b"", b"220 ready\r\n", pack(leases.Greeting(version=1))])
def test_nothing_is_sent_to_a_service_that_does_not_greet_as_a_prefill_instance(says):
    assert asyncio.run(what_a_service_hears(says)) == b""


def test_a_claim_holds_none_of_the_clients_text():
    heard = asyncio.run(what_a_service_hears(pack(leases.Greeting(leases.PROTOCOL_VERSION))))
    assert b"Claim" in heard and b"SET" not in heard


def test_hanging_up_frees_a_claimed_lease_and_a_closed_producers_port_is_not_dialled():
    async def check():
        async with holding() as (_, address, freed):
            assert await offer_from(address) == OFFER
            await freed.wait()
        with pytest.raises(ConnectionError, match="no prefill instance is at"):
            await offer_from(address)

    asyncio.run(check())


def test_an_offer_without_tails_is_read_as_version_2_first_wrote_it():
    endpoint = {"name": "rank", "metadata": b"", "address": 4096, "gpu": None}
    sent = {"type": "Offer", "parallel_config": [1, 1, 1, 1, False], "endpoints": [endpoint], "pages": [3, 4]}
    offer = msgspec.msgpack.decode(msgspec.msgpack.encode(sent), type=Offer)
    assert offer == Offer(ParallelConfig(), [Endpoint(**endpoint)], [3, 4], tails=[])
    assert offer.endpoints[0].address_of("full") == 4096


def test_declining_frees_a_lease():
    async def check():
        async with holding() as (_, address, freed):
            consumer = Consumer(TERMS, timeout=60)
            consumer.decline(Source(*address, REQUEST.lease))
            await freed.wait()
            with pytest.raises(ConnectionError, match="the lease has ended"):
                await offer_from(address)

    asyncio.run(check())


def test_a_malformed_claim_is_logged_and_leaves_the_lease_good(caplog):
    async def check():
        async with holding() as (_, address, _):
            reader, writer = await asyncio.open_connection(*address)
            writer.write(b"\x03\0\0\0abc")
            await reader.read()
            writer.close()
            assert await offer_from(address) == OFFER

    asyncio.run(check())
    assert "malformed" in caplog.text
