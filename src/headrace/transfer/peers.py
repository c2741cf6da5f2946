"""Whom the handoff may talk to. A client names the prefill instance, so no name is taken on trust."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network

from headrace.errors import UserError


class Peers:
    """The hosts that the operator allows: addresses, networks, and names, which are resolved once."""

    def __init__(self, entries: list[str] | None) -> None:
        self._networks = []
        for entry in entries or ["127.0.0.0/8"]:
            try:
                addresses = [entry] if "/" in entry else socket.gethostbyname_ex(entry)[2]
                self._networks += [IPv4Network(address, strict=False) for address in addresses]
            except (OSError, ValueError) as error:
                problem = f"kv_peers has {entry!r}, which is no IPv4 address, network or host"
                raise UserError(f"{problem}: {error}") from None

    def __contains__(self, address: str) -> bool:
        """Only an address can match, so a request cannot make this machine look a name up."""
        with suppress(ValueError):
            return any(IPv4Address(address) in network for network in self._networks)
        return False


def announce(host: str, port: int) -> socket.socket:
    """Show decode instances on this machine that a port is a prefill instance's, until the socket closes.

    The sign is a name in Linux's abstract socket namespace. That reaches exactly as far as loopback does,
    no HTTP client can make one, and it goes when its process does.
    """
    sign = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sign.bind(_sign_name(host, port))
    sign.shutdown(socket.SHUT_RD)
    return sign


def check_may_dial(host: str, port: int) -> None:
    """Raise ConnectionError for a loopback port that no prefill instance has announced."""
    address = IPv4Address(host)
    if address.is_loopback or address.is_unspecified:  # Linux takes 0.0.0.0 for loopback.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            if probe.connect_ex(_sign_name(host, port)):
                raise ConnectionError(f"no prefill instance is at {host}:{port}")


def _sign_name(host: str, port: int) -> str:
    return f"\0headrace-kv-producer {host}:{port}"
