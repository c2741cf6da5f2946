"""The handoff's side channel. A prefill instance holds a prompt's pages for as long as its lease runs.

A decode instance claims the lease by connecting, renews it while the request waits, and releases it after
reading. Only a lease that is still good at that moment shows that the pages were not reused under the read.

The producer speaks first, and a claim holds only digests. So a client that names some other service as its
prefill instance gets nothing sent there. Everything here runs on one event loop.
"""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, TypeVar

from msgspec import Struct

from headrace.errors import UserError
from headrace.messages import Request, Source
from headrace.transfer.jobs import Offer
from headrace.transfer.peers import Peers, announce, check_may_dial
from headrace.wire import READ_BYTES, ProtocolError, Unpacker, pack

logger = logging.getLogger(__name__)

T = TypeVar("T")

PROTOCOL_VERSION = 2  # of these messages, and of which rank holds an offered page
_MAX_MESSAGE_BYTES = 2**24
_MAX_DECLINES = 1024  # at once. Refusals cost a client nothing, and each takes a socket.
_RENEWALS_PER_LEASE = 4


class Terms(Struct):
    """What the two sides must agree on."""

    fingerprint: bytes
    transport: str


class Greeting(Struct, tag=True):
    version: int


class Claim(Struct, tag=True):
    lease: bytes  # a digest
    prompt: bytes  # a digest
    terms: Terms


class Renew(Struct, tag=True):
    pass


class Release(Struct, tag=True):
    pass


class Granted(Struct, tag=True):
    offer: Offer
    seconds: float


class Released(Struct, tag=True):
    """The lease was good until now."""


class Refused(Struct, tag=True):
    cause: str


def _digest(text: str) -> bytes:
    return sha256(text.encode()).digest()


def _prompt_digest(request: Request) -> bytes:
    return sha256(_digest(request.cache_salt) + request.prompt).digest()


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._unpacker = Unpacker(incoming, _MAX_MESSAGE_BYTES)
        self._arrived: deque[Any] = deque()

    def send(self, message: Struct) -> None:
        if not self._writer.is_closing():
            self._writer.write(pack(message))

    async def receive(self, timeout: float) -> Any:
        async with asyncio.timeout(timeout):
            while not self._arrived:
                data = await self._reader.read(READ_BYTES)
                if not data:
                    raise ConnectionError("the peer closed the connection")
                self._arrived.extend(self._unpacker.feed(data))
        return self._arrived.popleft()

    def close(self) -> None:
        self._writer.close()


@dataclass
class _Lease:
    request_id: int
    prompt: bytes  # a digest
    offer: Offer
    free: Callable[[], None]
    expiry: asyncio.TimerHandle


class Producer:
    """The prefill side."""

    def __init__(self, terms: Terms, peers: Peers, lease_seconds: float) -> None:
        self._terms = terms
        self._peers = peers
        self._lease_seconds = lease_seconds
        self._unclaimed: dict[bytes, _Lease] = {}
        self._names: dict[int, bytes] = {}  # of the unclaimed leases, by request

    async def listen(self, host: str) -> tuple[str, int]:
        try:
            self._server = await asyncio.start_server(self._serve, host, 0, family=socket.AF_INET, backlog=4096)
        except OSError as error:
            raise UserError(f"cannot listen on kv_host {host}: {error}") from None
        address = self._server.sockets[0].getsockname()
        self._sign = announce(*address)
        return address

    def hold(self, request: Request, offer: Offer, free: Callable[[], None]) -> None:
        """Start a lease. `free` is called once, however it ends."""
        name = _digest(request.lease)
        self._names[request.id] = name
        self._unclaimed[name] = _Lease(
            request_id=request.id,
            prompt=_prompt_digest(request),
            offer=offer,
            free=free,
            expiry=asyncio.get_running_loop().call_later(self._lease_seconds, self.forget, request.id),
        )

    def forget(self, request_id: int) -> None:
        """End a request's lease, unless it has been claimed."""
        if request_id in self._names:
            self._take(self._names[request_id]).free()

    def close(self) -> None:
        self._sign.close()
        self._server.close()

    def _take(self, name: bytes) -> _Lease:
        lease = self._unclaimed.pop(name)
        del self._names[lease.request_id]
        lease.expiry.cancel()
        return lease

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = _Connection(reader, writer, Claim | Renew | Release)
        with closing(connection), suppress(OSError, asyncio.CancelledError):
            address, _ = writer.get_extra_info("peername")
            if address not in self._peers:
                connection.send(Refused(f"{address} is not among the prefill instance's kv_peers"))
                return
            connection.send(Greeting(PROTOCOL_VERSION))
            try:
                await self._serve_claim(connection)
            except ProtocolError as error:
                logger.warning("KV handoff: hung up on %s, since %s", address, error)

    async def _serve_claim(self, connection: _Connection) -> None:
        claim = await connection.receive(self._lease_seconds)
        if not isinstance(claim, Claim) or claim.lease not in self._unclaimed:
            connection.send(Refused("the lease has ended, or was never made"))
            return
        lease = self._take(claim.lease)
        try:
            if cause := self._objection(claim, lease):
                connection.send(Refused(cause))
                return
            connection.send(Granted(lease.offer, self._lease_seconds))
            while isinstance(message := await connection.receive(self._lease_seconds), Renew):
                pass
            if isinstance(message, Release):
                connection.send(Released())
        finally:
            lease.free()

    def _objection(self, claim: Claim, lease: _Lease) -> str | None:
        if claim.prompt != lease.prompt:
            return "the lease is for another prompt or cache salt"
        if claim.terms.fingerprint != self._terms.fingerprint:
            return (
                "the two sides differ in weights, config, dtype, quantization or block size, "
                "or only one's max_model_len is past the model's sliding window"
            )
        if claim.terms.transport != self._terms.transport:
            return f"the prefill instance's kv_transport is {self._terms.transport}"
        return None


class ClaimedLease:
    """The decode side of one lease, from the request's arrival. Its methods raise OSError with the cause."""

    def __init__(self, source: Source, claim: Claim, timeout: float) -> None:
        self._timeout = timeout
        self._connection: _Connection | None = None
        self._renewal: asyncio.TimerHandle | None = None
        self.claiming = asyncio.create_task(self._claim(source, claim))

    async def offer(self) -> Offer:
        return await self.claiming

    async def release(self) -> None:
        """Free the pages, and learn that they were held until now."""
        assert self._connection
        self._connection.send(Release())
        await self._expect(Released)

    def close(self) -> None:
        """Hanging up frees the pages too, but a claim on its way must arrive first."""
        self.claiming.add_done_callback(self._hang_up)

    def _hang_up(self, claiming: asyncio.Task[Offer]) -> None:
        if not claiming.cancelled():
            claiming.exception()  # Nobody else may ask for it, and asyncio would log that.
        if self._renewal:
            self._renewal.cancel()
        if self._connection:
            self._connection.close()

    async def _claim(self, source: Source, claim: Claim) -> Offer:
        check_may_dial(source.host, source.port)
        async with asyncio.timeout(self._timeout):
            reader, writer = await asyncio.open_connection(source.host, source.port)
        self._connection = _Connection(reader, writer, Greeting | Granted | Released | Refused)
        greeting = await self._expect(Greeting)
        if greeting.version != PROTOCOL_VERSION:
            raise ConnectionError("the prefill instance runs another version of the handoff")
        self._connection.send(claim)
        granted = await self._expect(Granted)
        self._renew(self._connection, granted.seconds / _RENEWALS_PER_LEASE)
        return granted.offer

    def _renew(self, connection: _Connection, interval: float) -> None:
        connection.send(Renew())
        self._renewal = asyncio.get_running_loop().call_later(interval, self._renew, connection, interval)

    async def _expect(self, kind: type[T]) -> T:
        assert self._connection
        message = await self._connection.receive(self._timeout)
        if isinstance(message, Refused):
            raise ConnectionError(message.cause)
        if not isinstance(message, kind):
            raise ProtocolError(f"the peer sent {type(message).__name__} in place of {kind.__name__}")
        return message


class Consumer:
    """The decode side: the leases of the requests that wait for their pages."""

    def __init__(self, terms: Terms, timeout: float) -> None:
        self._terms = terms
        self._timeout = timeout
        self._leases: dict[int, ClaimedLease] = {}  # by request
        self._declines: set[asyncio.Task[Offer]] = set()

    def claim(self, request: Request, source: Source) -> None:
        self._leases[request.id] = self._claim(source, _prompt_digest(request))

    def take(self, request_id: int) -> ClaimedLease | None:
        """Hand over a request's lease, which the caller must close."""
        return self._leases.pop(request_id, None)

    def forget(self, request_id: int) -> None:
        if lease := self.take(request_id):
            lease.close()

    def decline(self, source: Source) -> None:
        """End a lease unread: a claim for no prompt is refused, which frees the pages."""
        if len(self._declines) < _MAX_DECLINES:  # Any others expire.
            lease = self._claim(source, prompt=b"")
            self._declines.add(lease.claiming)
            lease.claiming.add_done_callback(self._declines.remove)
            lease.close()

    def close(self) -> None:
        for request_id in list(self._leases):
            self.forget(request_id)

    def _claim(self, source: Source, prompt: bytes) -> ClaimedLease:
        claim = Claim(_digest(source.lease), prompt, self._terms)
        return ClaimedLease(source, claim, self._timeout)
