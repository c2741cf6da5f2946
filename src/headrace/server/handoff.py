"""vLLM's `kv_transfer_params`, by which a router carries a request from a prefill instance to a decode one."""

import secrets
import uuid
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.frontend.output_processor import Choice
from headrace.messages import Source
from headrace.transfer.peers import Peers

Short = Annotated[str, Meta(max_length=256)]


class TransferParams(Struct):
    """Routers pass on whatever the prefill instance gave them, and may add fields of their own."""

    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_host: Short | None = None
    remote_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    remote_request_id: Short | None = None


class Handoff:
    """Checks a request's `kv_transfer_params`, and turns them into the engine's terms."""

    def __init__(self, options: EngineConfig) -> None:
        self._is_consumer = options.is_kv_consumer
        self._peers = Peers(options.kv_peers)
        self._engine_id = uuid.uuid4().hex
        self.address: tuple[str, int] | None = None  # of a prefill engine's side channel, once it is ready

    def source_of(self, params: TransferParams | None) -> Source | None:
        """The prefill instance that holds the request's pages, if it names one."""
        if not params or not params.do_remote_prefill:
            return None
        if not self._is_consumer:
            raise UserError("kv_transfer_params.do_remote_prefill needs a server started with --kv-role kv_consumer")
        if not (params.remote_host and params.remote_port and params.remote_request_id):
            raise UserError("kv_transfer_params needs the remote_host, remote_port and remote_request_id of a prefill")
        if params.remote_host not in self._peers:
            raise UserError(f"kv_transfer_params.remote_host {params.remote_host!r} is not an address in --kv-peers")
        return Source(params.remote_host, params.remote_port, params.remote_request_id)

    def attach(self, params: TransferParams | None, choice: Choice) -> dict[str, Any] | None:
        """Make a request's first choice pull its prompt, or hold it. Returns the parameters for the response."""
        if source := self.source_of(params):
            choice.request = structs.replace(choice.request, source=source)
        if not params or not params.do_remote_decode:
            return None
        if self.address is None:
            raise UserError("kv_transfer_params.do_remote_decode needs a server started with --kv-role kv_producer")
        choice.request = structs.replace(choice.request, lease=secrets.token_hex(16))
        host, port = self.address
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._engine_id,
            "remote_request_id": choice.request.lease,
            "remote_host": host,
            "remote_port": port,
            "remote_block_ids": [],  # They travel on the side channel, where no client can change them.
        }
