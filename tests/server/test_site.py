"""A server behind TLS, with clients' certificates, under a prefix."""

import json
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest
from support.servers import KEY, Server

from headrace.errors import UserError
from headrace.server.config import ServerConfig
from headrace.server.site import tls_context


@pytest.mark.slow
def test_a_server_speaks_tls_to_known_clients_under_its_root_path(tiny, tmp_path):
    certificate = tmp_path / "certificate.pem"
    key = tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    stranger = ssl.create_default_context(cafile=certificate)
    known = ssl.create_default_context(cafile=certificate)
    known.load_cert_chain(certificate, key)
    flags = [f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}", f"--ssl-ca-certs={certificate}"]
    flags += ["--ssl-cert-reqs=2", "--root-path=/llm/", "--skip-tokenizer-init", "--kernels=torch"]

    with Server(tiny("llama")[0], *flags) as server:
        url = server.ready().url

        def call(path, body=None, *, context=known, api_key=KEY):
            headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
            direct = urllib.request.build_opener(
                urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
            )
            with direct.open(urllib.request.Request(url + path, body, headers)) as reply:
                return reply.read()

        assert url.startswith("https://")
        body = b'{"prompt": [1, 2], "max_tokens": 3, "ignore_eos": true}'
        for path in ("/llm/v1/completions?a=b", "/v1/completions"):
            assert json.loads(call(path, body))["usage"]["completion_tokens"] == 3
        call("/llm/health", api_key="wrong")
        with pytest.raises(urllib.error.HTTPError, match="401"):
            call("/llm/v1/models", api_key="wrong")
        with pytest.raises(OSError):
            call("/health", context=stranger)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"ssl_keyfile": "key.pem"}, "need ssl_certfile"),
        ({"ssl_certfile": "missing.pem"}, "ssl_certfile.*No such file"),
        ({"ssl_certfile": "missing.pem", "ssl_cert_reqs": 2}, "needs ssl_ca_certs"),
    ],
)
def test_half_a_tls_setup_is_refused(options, cause):
    with pytest.raises(UserError, match=cause):
        tls_context(ServerConfig(**options))
