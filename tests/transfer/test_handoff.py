"""Between real servers, over NIXL unless a test says otherwise."""

import pickle
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
from support import mtp, tiny_models
from support.handoff import HOLD, PATH, Expected, assert_no_pages_held, hold, instance, received, request
from support.layouts import name_of
from support.namespaces import in_namespace, require_module
from support.servers import wait_until

pytestmark = pytest.mark.slow

LEASE_S = 3


def failures(decode):
    return decode.metric("headrace:handoff_failures_total")


def listening(server):
    return [each.laddr for each in server.engine.net_connections() if each.status == psutil.CONN_LISTEN]


@pytest.fixture(scope="module", params=[1, 2], ids=["one step in flight", "two steps in flight"])
def steps_in_flight(request):
    return request.param


@pytest.fixture(scope="module")
def pair(tiny, steps_in_flight):
    require_module("nixl")
    folder = tiny("llama3")[0]
    decoding = "--max-num-seqs=2", "--kv-handoff-timeout=4", "--num-gpu-blocks-override=130"
    with (
        instance(folder, "producer", {}, f"--kv-lease-seconds={LEASE_S}", steps_in_flight=steps_in_flight) as p,
        instance(folder, "consumer", {}, *decoding, steps_in_flight=steps_in_flight) as d,
    ):
        yield p.ready(), d.ready(), Expected(folder)


@pytest.fixture
def sides(pair):
    yield pair
    pair[2].check_handoff(*pair[:2], request())
    assert_no_pages_held(*pair[:2])


@pytest.mark.parametrize(
    "family, overrides, prefill_layouts, decode_layouts",
    [
        ("qwen3", {"num_attention_heads": 4}, [{"tp": 4}, {"pcp": 2}], [{}, {"tp": 2}]),
        ("deepseek-v3.2", {}, [{"tp": 2, "dcp": 2}], [{"tp": 3, "dcp": 3}, {"dp": 2}]),
    ],
    ids=lambda value: "+".join(map(name_of, value)) if isinstance(value, list) else name_of(value),
)
def test_every_pair_of_layouts_gives_one_engines_answer(tmp_path, family, overrides, prefill_layouts, decode_layouts):
    require_module("nixl")
    check_layouts(tmp_path, family, overrides, prefill_layouts, decode_layouts)


def check_layouts(folder, family, overrides, prefill_layouts, decode_layouts, *flags):
    tiny_models.save(family, folder, **overrides)
    with ExitStack() as stack:
        prefills = [stack.enter_context(instance(folder, "producer", layout, *flags)) for layout in prefill_layouts]
        decodes = [stack.enter_context(instance(folder, "consumer", layout, *flags)) for layout in decode_layouts]
        expected = Expected(folder)
        for prefill in prefills:
            for decode in decodes:
                for length in (2, 32, 33, 47):
                    expected.check_handoff(prefill.ready(), decode.ready(), request(length))
        assert_no_pages_held(*prefills, *decodes)


def test_with_drafts_and_an_fp8_cache(tmp_path):
    require_module("nixl")
    mtp.save("deepseek-v3.2", tmp_path)
    flags = '--speculative-config={"method": "mtp", "num_speculative_tokens": 2}', "--kv-cache-dtype=fp8"
    with instance(tmp_path, "producer", {}, *flags) as prefill, instance(tmp_path, "consumer", {}, *flags) as decode:
        Expected(tmp_path, kv_cache_dtype="fp8").check_handoff(prefill.ready(), decode.ready(), request(max_tokens=9))
        assert decode.metric("vllm:spec_decode_num_draft_tokens_total") > 0


def test_over_mooncake(tmp_path):
    require_module("mooncake.engine")
    in_namespace("transfer.test_handoff:over_mooncake", tmp_path)


def over_mooncake(folder):
    check_layouts(folder, "llama", {}, [{"tp": 2}], [{}], "--kv-transport=mooncake")
    with instance(folder, "consumer", {}, "--kv-transport=mooncake") as decode:
        for _ in range(2):
            with instance(folder, "producer", {}, "--kv-transport=mooncake") as prefill:
                Expected(folder).check_handoff(prefill.ready(), decode.ready(), request())
        assert "kv_consumer over mooncake" in decode.log
        beyond = [address for address in listening(decode) if address.ip != "127.0.0.1"]
        assert beyond and all(f":{address.port}" in decode.log for address in beyond)


def test_nixl_listens_on_the_kv_host_alone(tmp_path):
    require_module("nixl")
    in_namespace("transfer.test_handoff:on_one_of_two_interfaces", tmp_path)


def on_one_of_two_interfaces(folder):
    subprocess.run(["mount", "-t", "sysfs", "sysfs", "/sys"], check=True)  # UCX lists interfaces from there.
    subprocess.run(["ip", "link", "add", "private", "type", "veth", "peer", "name", "public"], check=True)
    for name, address in {"private": "10.99.0.1/24", "public": "10.98.0.1/24"}.items():
        subprocess.run(["ip", "address", "add", address, "dev", name], check=True)
        subprocess.run(["ip", "link", "set", name, "up"], check=True)
    tiny_models.save("llama", folder)
    flags = "--kv-host=10.99.0.1", "--kv-peers=10.99.0.0/24"
    with instance(folder, "producer", {}, *flags) as prefill, instance(folder, "consumer", {}, *flags) as decode:
        Expected(folder).check_handoff(prefill.ready(), decode.ready(), request())
        for server in (prefill, decode):
            assert {address.ip for address in listening(server)} == {"10.99.0.1"}
            assert "listens beyond" not in server.log


def test_the_log_and_metrics_show_the_path_and_only_loopback_listens(sides):
    prefill, decode, expected = sides
    response = expected.check_handoff(prefill, decode, request())
    assert response["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert decode.metric("headrace:handoff_received_bytes_total") > 0 < decode.metric("headrace:handoff_seconds_total")
    assert "kv_producer over nixl" in prefill.log and "kv_consumer over nixl" in decode.log
    assert {address.ip for address in listening(prefill) + listening(decode)} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 1}, {"temperature": 1.0, "seed": 7, "n": 3, "repetition_penalty": 1.5}]
)
def test_sampling_options(sides, fields):
    sides[2].check_handoff(*sides[:2], request(**fields))


def test_only_the_pages_that_decode_lacks_are_pulled(sides):
    prefill, decode, expected = sides
    body = request(33)
    expected.check_handoff(prefill, decode, body | {"prompt": body["prompt"][:17], "max_tokens": 1})
    partial = expected.check_handoff(prefill, decode, body, pulled=16)
    assert partial["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
    expected.check_handoff(prefill, decode, body, pulled=0)
    expected.check_handoff(prefill, decode, request(1))
    expected.check_handoff(prefill, decode, request(prompt_logprobs=0), pulled=0)


def test_a_lease_that_nobody_claims_expires_and_a_late_claim_is_refused(sides):
    prefill, decode, expected = sides
    params, before = hold(prefill, body := request()), failures(decode)
    assert_no_pages_held(prefill)
    hold(prefill, request(500))  # This overwrites those pages.
    expected.check(body, decode.json(PATH, body | {"kv_transfer_params": params}))
    assert failures(decode) == before + 1


def test_a_lease_is_renewed_while_decode_is_busy(sides):
    prefill, decode, _ = sides
    hogs = [decode.send(PATH, request(5, max_tokens=500, n=128, temperature=1.0)) for _ in range(2)]
    wait_until(lambda: decode.metric("vllm:num_requests_waiting") > 128)
    before, body = received(decode), request()
    with closing(decode.send(PATH, body | {"kv_transfer_params": hold(prefill, body)})) as waiting:
        time.sleep(1.5 * LEASE_S)
        assert received(decode) == before and decode.metric("vllm:num_preemptions_total") > 0
        for hog in hogs:
            hog.close()
        assert waiting.getresponse().status == 200
    assert received(decode) == before + 29


def test_preemption_on_the_decode_side(sides):
    prefill, decode, expected = sides
    before, body = decode.metric("vllm:num_preemptions_total"), request(200, max_tokens=200, n=2)
    expected.check_handoff(prefill, decode, body)
    assert decode.metric("vllm:num_preemptions_total") > before


@pytest.mark.parametrize("change", [{"prompt": [5] * 30}, {"cache_salt": "another tenant"}])
def test_parameters_serve_only_their_own_prompt_and_only_once(sides, change):
    prefill, decode, expected = sides
    params, before = hold(prefill, body := request()), received(decode)
    for each in (body | change, body):
        expected.check(each, decode.json(PATH, each | {"kv_transfer_params": params}))
    assert received(decode) == before


def test_a_frozen_prefill_instance_means_recomputing(sides):
    prefill, decode, expected = sides
    params, engine = hold(prefill, body := request()), prefill.engine
    engine.send_signal(signal.SIGSTOP)
    try:
        expected.check(body, decode.json(PATH, body | {"kv_transfer_params": params}))
    finally:
        engine.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"remote_host": "192.0.2.1"}, "not an address in --kv-peers"),
        ({"remote_host": "example.invalid"}, "not an address in --kv-peers"),
        ({"remote_port": 0}, "remote_port"),
        ({"remote_request_id": None}, "remote_request_id"),
        (HOLD, "kv_producer"),
    ],
)
def test_bad_parameters_get_a_400(sides, change, cause):
    params = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 1, "remote_request_id": "x"}
    status, message = sides[1].refusal(PATH, request(kv_transfer_params=params | change))
    assert status == 400 and cause in message


def test_noise_on_the_side_channel_harms_nothing(sides):
    params = hold(sides[0], request())
    for noise in (pickle.dumps(print), b"\x03\0\0\0abc", b"\xff" * 100):
        with socket.create_connection((params["remote_host"], params["remote_port"])) as connection, suppress(OSError):
            connection.sendall(noise)
    assert sides[0].ask("/health")[0] == 200


def test_another_model_is_refused_and_a_refused_request_frees_its_pages(pair, tmp_path):
    (_, decode, expected), body = pair, request()
    tiny_models.save("llama3", tmp_path, rms_norm_eps=0.1)
    with instance(tmp_path, "producer", {}, "--kv-lease-seconds=3600") as other:
        expected.check_handoff(other.ready(), decode, body, pulled=0)
        assert decode.refusal(PATH, body | {"top_p": 5, "kv_transfer_params": hold(other, body)})[0] == 400
        assert_no_pages_held(other)


def test_instances_with_both_roles_hand_off_either_way(tiny):
    """This is how vLLM's guides start both sides."""
    require_module("nixl")
    folder = tiny("llama3")[0]
    connector = "--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
    with instance(folder, "both") as first, instance(folder, None, {}, *connector) as second:
        expected = Expected(folder)
        expected.check_handoff(first.ready(), second.ready(), request())
        expected.check_handoff(second, first, request())
        assert_no_pages_held(first, second)
