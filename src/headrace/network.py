"""This machine's interfaces, and the ports that this process listens on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import psutil

logger = logging.getLogger(__name__)


def interface_of(address: str) -> str | None:
    """The name of the network interface that has this address, if any has."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


@contextmanager
def naming_open_ports(library: str, host: str) -> Iterator[None]:
    """Warn of each port that `library` opens within this block, beyond `host` and loopback."""
    before = _listening()
    yield
    exposed = [
        f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        for address, port in sorted(_listening() - before)
        if address != host and not ip_address(address).is_loopback
    ]
    if exposed:
        logger.warning(
            "%s listens beyond %s, on %s. Whoever reaches those ports can read the KV cache.",
            library,
            host,
            ", ".join(exposed),
        )


def _listening() -> set[tuple[str, int]]:
    connections = psutil.Process().net_connections("tcp")
    return {(each.laddr.ip, each.laddr.port) for each in connections if each.status == psutil.CONN_LISTEN}
