"""Who may call: API keys, the caches that they keep apart, and web pages."""

from contextlib import closing

import pytest
from support.servers import KEY, ONE_THREAD, Server, wait_until

from headrace.errors import UserError
from headrace.server.access import tenant_of
from headrace.server.config import ServerConfig

COMPLETIONS = "/v1/completions"
OTHER_KEY = "another-tenants-key"
PAGE = "https://app.example"
BODY = {"prompt": "a", "max_tokens": 1}
ALLOW_ORIGIN = "Access-Control-Allow-Origin"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-client"}


@pytest.fixture(scope="module")
def pool_flags(tmp_path_factory):
    return "--block-size=16", "--kv-pool-timeout=60", "--kv-pool", tmp_path_factory.mktemp("pool")


@pytest.fixture(scope="module")
def shared(chat_model, pool_flags):
    """A server with two tenants, a pool, and one allowed origin."""
    with Server(chat_model[0], *pool_flags, "--allowed-origins", f'["{PAGE}"]', keys=(KEY, OTHER_KEY)) as server:
        yield server.ready()


def cached_tokens(server, key, token, **fields):
    response = server.json(COMPLETIONS, BODY | {"prompt": [token] * 40} | fields, key)
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def preflight(server, origin):
    with closing(server.connect()) as connection:
        connection.request("OPTIONS", COMPLETIONS, headers=PREFLIGHT | {"Origin": origin})
        return connection.getresponse()


@pytest.mark.slow
def test_keys_share_no_prefix_whatever_salt_a_caller_sends(shared):
    assert [cached_tokens(shared, key, 10) for key in (KEY, OTHER_KEY, KEY, OTHER_KEY)] == [0, 0, 32, 32]
    assert cached_tokens(shared, KEY, 11) == 0
    assert cached_tokens(shared, OTHER_KEY, 11, cache_salt=f"{tenant_of(KEY)}:") == 0


@pytest.mark.slow
def test_a_server_keyed_by_the_environment_finds_only_that_keys_pages_in_the_pool(chat_model, pool_flags, shared):
    cached_tokens(shared, KEY, 12)
    cached_tokens(shared, OTHER_KEY, 13)
    with Server(chat_model[0], *pool_flags, keys=(), environment=ONE_THREAD | {"VLLM_API_KEY": OTHER_KEY}) as second:
        assert [second.ready().refusal(COMPLETIONS, BODY, key)[0] for key in (None, KEY)] == [401, 401]
        assert "with an API key" in second.log and OTHER_KEY not in second.log
        wait_until(lambda: not shared.metric("vllm:kv_cache_usage_perc"))  # Its saves have ended.
        assert [cached_tokens(second, OTHER_KEY, token) for token in (12, 13)] == [0, 32]


def test_the_flag_overrides_the_environments_key_and_an_empty_variable_is_no_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert ServerConfig(api_key=["new"]).api_keys == ["new"]
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert ServerConfig().api_keys == []


@pytest.mark.slow
def test_no_web_page_may_call_by_default_and_a_proxy_may(server):
    for origin in (PAGE, "null", server.url):
        response = server.response(COMPLETIONS, BODY, headers={"Origin": origin})
        assert response.status == 403 and ALLOW_ORIGIN not in response.headers
        assert preflight(server, origin).status == 403
    proxied = {"Host": "llm.example", "X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"}
    assert server.response(COMPLETIONS, BODY, headers=proxied).status == 200


@pytest.mark.slow
def test_an_allowed_page_passes_preflight_and_can_read_answers_streams_and_errors(shared):
    asked = preflight(shared, PAGE)
    assert (asked.status, asked.headers[ALLOW_ORIGIN]) == (200, PAGE)
    assert asked.headers["Access-Control-Allow-Headers"] == "authorization, x-client"
    assert "POST" in asked.headers["Access-Control-Allow-Methods"]
    for fields, key, status in ({}, KEY, 200), ({"stream": True}, KEY, 200), ({"n": 0}, KEY, 400), ({}, None, 401):
        response = shared.response(COMPLETIONS, BODY | fields, key, headers={"Origin": PAGE})
        assert (response.status, response.headers[ALLOW_ORIGIN], response.headers["Vary"]) == (status, PAGE, "Origin")


@pytest.mark.slow
@pytest.mark.parametrize("origin", [f"{PAGE}.other.example", f"{PAGE}:8443", "http://app.example", "null", ""])
def test_an_origin_must_match_exactly(shared, origin):
    response = shared.response(COMPLETIONS, BODY, headers={"Origin": origin})
    assert response.status == 403 and ALLOW_ORIGIN not in response.headers


def test_origins_are_read_as_vllm_spells_them_and_a_mistake_is_named():
    assert ServerConfig(allowed_origins='["*", "http://A.example:81"]').origins == {"*", "http://a.example:81"}
    assert ServerConfig(allowed_origins=PAGE).origins == {PAGE}
    for mistake in (f"{PAGE}/", "app.example", "https://*.example", "[1]", "[*]"):
        with pytest.raises(UserError, match="allowed_origins"):
            ServerConfig(allowed_origins=mistake)
