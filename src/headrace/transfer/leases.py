"""The handoff's side channel. A prefill instance holds a prompt's pages for as long as its lease runs.

A decode instance claims the lease by connecting, renews it while the request waits, and releases it after
reading. Only a lease that is still good at that moment shows that the pages were not reused under the read.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from msgspec import Struct

from headrace.errors import UserError
from headrace.messages import Request, Source
from headrace.transfer.jobs import Offer
from headrace.wire import Unpacker, pack

_MAX_MESSAGE_BYTES = 2**24


class Claim(Struct, tag=True):
    lease: str
    fingerprint: bytes
    transport: str
    prompt: bytes  # a digest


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


def prompt_digest(request: Request) -> bytes:
    return sha256(sha256(request.cache_salt.encode()).digest() + request.prompt).digest()


class Peers:
    """The hosts that the operator allows: addresses, networks, and names, which are resolved once."""

    def __init__(self, entries: list[str] | None) -> None:
        self._networks = []
        for entry in entries or ["127.0.0.0/8"]:
            try:
                addresses = [entry] if "/" in entry else socket.gethostbyname_ex(entry)[2]
                self._networks += [ipaddress.ip_network(address, strict=False) for address in addresses]
            except (OSError, ValueError) as error:
                raise UserError(f"kv_peers has {entry!r}, which is no IPv4 address, network or host: {error}") from None

    def __contains__(self, address: str) -> bool:
        """Only an address can match, so a request cannot make this machine look a name up."""
        with suppress(ValueError):
            return any(ipaddress.ip_address(address) in network for network in self._networks)
        return False


class _Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader, self._writer, self._unpacker = reader, writer, Unpacker(incoming, _MAX_MESSAGE_BYTES)
        self._arrived: list[Any] = []

    def send(self, message: Struct) -> None:
        if not self._writer.is_closing():
            self._writer.write(pack(message))

    async def receive(self, timeout: float) -> Any:
        async with asyncio.timeout(timeout):
            while not self._arrived:
                if not (data := await self._reader.read(2**16)):
                    raise ConnectionError("the peer closed the connection")
                self._arrived += self._unpacker.feed(data)
        return self._arrived.pop(0)

    def close(self) -> None:
        self._writer.close()


@dataclass
class _Lease:
    offer: Offer
    prompt: bytes
    free: Callable[[], None]
    expiry: asyncio.TimerHandle


class Producer:
    """The prefill side. All its methods run on one event loop."""

    def __init__(self, fingerprint: bytes, transport: str, peers: Peers, seconds: float) -> None:
        self._fingerprint, self._transport, self._peers, self._seconds = fingerprint, transport, peers, seconds
        self._unclaimed: dict[str, _Lease] = {}

    async def listen(self, host: str) -> tuple[str, int]:
        try:
            self._server = await asyncio.start_server(self._serve, host, 0, family=socket.AF_INET, backlog=4096)
        except OSError as error:
            raise UserError(f"cannot listen on kv_host {host}: {error}") from None
        return self._server.sockets[0].getsockname()

    def hold(self, request: Request, offer: Offer, free: Callable[[], None]) -> None:
        expiry = asyncio.get_running_loop().call_later(self._seconds, self._expire, request.lease)
        self._unclaimed[request.lease] = _Lease(offer, prompt_digest(request), free, expiry)

    def close(self) -> None:
        self._server.close()

    def _expire(self, name: str) -> None:
        self._unclaimed.pop(name).free()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(_Line(reader, writer, Claim | Renew | Release)) as line, suppress(OSError, asyncio.CancelledError):
            if (address := writer.get_extra_info("peername")[0]) not in self._peers:
                return line.send(Refused(f"{address} is not among the prefill instance's kv_peers"))
            claim = await line.receive(self._seconds)
            if not isinstance(claim, Claim) or (lease := self._unclaimed.pop(claim.lease, None)) is None:
                return line.send(Refused("the lease has ended, or was never made"))
            lease.expiry.cancel()
            try:
                await self._follow(line, claim, lease)
            finally:
                lease.free()

    async def _follow(self, line: _Line, claim: Claim, lease: _Lease) -> None:
        if claim.prompt != lease.prompt:
            return line.send(Refused("the lease is for another prompt or cache salt"))
        if claim.fingerprint != self._fingerprint:
            return line.send(Refused("the two sides differ in weights, config, dtype, quantization or block size"))
        if claim.transport != self._transport:
            return line.send(Refused(f"the prefill instance's kv_transport is {self._transport}"))
        line.send(Granted(lease.offer, self._seconds))
        while isinstance(message := await line.receive(self._seconds), Renew):
            pass
        if isinstance(message, Release):
            line.send(Released())


class Consumer:
    """The decode side of one lease, from the request's arrival. Its methods raise OSError with the cause."""

    def __init__(self, source: Source, claim: Claim, timeout: float) -> None:
        self._timeout = timeout
        self._line: _Line | None = None
        self._renewal: asyncio.TimerHandle | None = None
        self._offer = asyncio.create_task(self._claim(source, claim))

    async def offer(self) -> Offer:
        return await self._offer

    async def release(self) -> None:
        await self._ask(Release(), Released)

    def close(self) -> None:
        """Hanging up frees the pages too, but a claim on its way must arrive first."""
        self._offer.add_done_callback(self._hang_up)

    def _hang_up(self, offer: asyncio.Task[Offer]) -> None:
        if not offer.cancelled():
            offer.exception()  # Nobody else may ask for it, and asyncio would log that.
        if self._renewal:
            self._renewal.cancel()
        if self._line:
            self._line.close()

    async def _claim(self, source: Source, claim: Claim) -> Offer:
        streams = await asyncio.wait_for(asyncio.open_connection(source.host, source.port), self._timeout)
        self._line = _Line(*streams, Granted | Released | Refused)
        granted = await self._ask(claim, Granted)
        self._renew(self._line, granted.seconds / 4)
        return granted.offer

    def _renew(self, line: _Line, interval: float) -> None:
        line.send(Renew())
        self._renewal = asyncio.get_running_loop().call_later(interval, self._renew, line, interval)

    async def _ask(self, question: Struct, expected: type) -> Any:
        assert self._line
        self._line.send(question)
        if not isinstance(answer := await self._line.receive(self._timeout), expected):
            raise ConnectionError(answer.cause if isinstance(answer, Refused) else "the peer's answer made no sense")
        return answer
