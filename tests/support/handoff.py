"""Prefill and decode servers, and the two requests that a router makes of them."""

from headrace import SamplingParams
from support.layouts import NAMES
from support.pools import fresh_prompt
from support.reference import load
from support.servers import Server, wait_until

PATH = "/v1/completions"
HOLD = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None, "remote_port": None}
GREEDY = {"temperature": 0, "max_tokens": 5, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


def instance(folder, role, layout=None, *flags, **options):
    ranks = [f"--{NAMES[name].replace('_', '-')}={size}" for name, size in (layout or {}).items()]
    small = "--block-size=4", "--num-gpu-blocks-override=128", "--kv-handoff-timeout=30", "--skip-tokenizer-init"
    roles = [f"--kv-role=kv_{role}"] if role else []
    return Server(folder, *roles, *small, *ranks, *flags, **options)


def request(length=30, **fields):
    return GREEDY | {"prompt": fresh_prompt(length)["prompt_token_ids"]} | fields


def hold(prefill, body):
    return prefill.json(PATH, body | {"max_tokens": 1, "kv_transfer_params": HOLD})["kv_transfer_params"]


def received(decode):
    return decode.metric("headrace:handoff_received_tokens_total")


def assert_no_pages_held(*servers):
    wait_until(lambda: not any(server.metric("vllm:kv_cache_usage_perc") for server in servers))


class Expected:
    """What one engine answers."""

    def __init__(self, folder, **options):
        self._llm = load(folder, **options)

    def check(self, body, response):
        fields = {name: value for name, value in body.items() if name in SamplingParams.__struct_fields__}
        outputs = self._llm.generate({"prompt_token_ids": body["prompt"]}, SamplingParams(**fields))[0].outputs
        assert len(response["choices"]) == len(outputs)
        for choice, output in zip(response["choices"], outputs):
            assert choice["token_ids"] == output.token_ids
            expected = [entries[token].logprob for entries, token in zip(output.logprobs, output.token_ids)]
            assert max(abs(a - b) for a, b in zip(choice["logprobs"]["token_logprobs"], expected)) < 1e-3

    def check_handoff(self, prefill, decode, body, pulled=None):
        """By default all but the prompt's last token must arrive by the handoff."""
        before = received(decode)
        response = decode.json(PATH, body | {"kv_transfer_params": hold(prefill, body)})
        self.check(body, response)
        assert received(decode) - before == (len(body["prompt"]) - 1 if pulled is None else pulled)
        return response
