"""The router's options, from which its flags are derived."""

from typing import Annotated

from msgspec import Meta

from headrace.errors import UserError
from headrace.server.config import HttpConfig, Word


class RouterConfig(HttpConfig, frozen=True, kw_only=True):
    worker_urls: Annotated[list[Word] | None, Meta(description="URLs of plain replicas to balance")] = None
    prefill: Annotated[list[Word] | None, Meta(description="URLs of kv_producer instances")] = None
    decode: Annotated[list[Word] | None, Meta(description="URLs of kv_consumer instances")] = None
    health_timeout: Annotated[
        float, Meta(gt=0, description="seconds of ill health after which an instance's requests are moved or failed")
    ] = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.worker_urls and (self.prefill or self.decode):
            raise UserError("a router takes either --worker-urls, or --prefill and --decode")
        if not self.worker_urls and not (self.prefill and self.decode):
            raise UserError("a router needs --worker-urls, or at least one --prefill URL and one --decode URL")
