"""How clients reach the server's routes: over TLS, and under a prefix."""

import ssl
from typing import Any, NoReturn

from aiohttp import web

from headrace.errors import UserError
from headrace.server.config import ServerConfig


def tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    """The settings for HTTPS, or None if the server is to speak plain HTTP."""
    if config.ssl_certfile is None:
        if config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs or config.ssl_ciphers:
            raise UserError("the other ssl options need ssl_certfile")
        return None
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise UserError("ssl_cert_reqs needs ssl_ca_certs, to check clients' certificates against")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    option = "ssl_certfile or ssl_keyfile"
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password=_refuse_to_prompt)
        if config.ssl_ca_certs:
            option = "ssl_ca_certs"
            context.load_verify_locations(config.ssl_ca_certs)
        if config.ssl_ciphers:
            option = "ssl_ciphers"
            context.set_ciphers(config.ssl_ciphers)
    except OSError as error:
        raise UserError(f"cannot use {option}: {error}") from None
    return context


def strip_root_path(runner: web.AppRunner, root_path: str) -> None:
    """Have a runner that is set up drop this prefix from paths, before routing and access checks see them."""
    prefix = root_path.rstrip("/")
    if not prefix:
        return
    assert runner.server is not None
    new_request = runner.server.request_factory

    def new_stripped_request(*args: Any) -> web.BaseRequest:
        request = new_request(*args)
        url = request.rel_url
        if not url.raw_path.startswith(f"{prefix}/"):  # The proxy may have removed it already.
            return request
        return request.clone(rel_url=url.with_path(url.raw_path.removeprefix(prefix), encoded=True, keep_query=True))

    runner.server.request_factory = new_stripped_request


def _refuse_to_prompt() -> NoReturn:
    raise UserError("the TLS key is encrypted; give ssl_keyfile a key that needs no password")
