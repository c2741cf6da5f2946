"""The two bodies that a router makes of a client's one: for a prefill instance, and for a decode instance."""

from typing import Any

from msgspec import Raw

from headrace.router.instances import prefix_hashes
from headrace.server.apis import RESPONSES_PATH
from headrace.server.bodies import load_object
from headrace.server.sending import encode

_PREFIX_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
# They shape only the output, and the prefill instance's is dropped.
_NOT_FOR_PREFILL = {
    "echo",
    "logprobs",
    "max_completion_tokens",
    "n",
    "return_token_ids",
    "stream",
    "stream_options",
    "top_logprobs",
}
_HOLD_PROMPT = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}


class Handshake:
    """A parsed request. Making one is slow for a large body, and its methods only copy bytes."""

    def __init__(self, data: bytes, path: str, keys: list[str]) -> None:
        fields = load_object(data)
        fields.pop("kv_transfer_params", None)
        self.request_id = fields.get("request_id")
        self.needs_prefill = not (_scores_prompt(fields) or _has_several_prompts(fields) or _is_cut_to_fit(fields))
        self._limit_field = "max_output_tokens" if path == RESPONSES_PATH else "max_tokens"
        self._fields = {name: Raw(encode(value)) for name, value in fields.items()}
        # Instances share no page between keys or salts, so neither does the choice of an instance.
        salt = *keys, encode(self._fields.get("cache_salt"))
        self.hashes = prefix_hashes(encode([self._fields.get(name) for name in _PREFIX_FIELDS]), salt)

    def prefill_body(self) -> bytes:
        fields: dict[str, Any] = self._fields | _HOLD_PROMPT | {self._limit_field: 1}
        for name in _NOT_FOR_PREFILL:
            fields.pop(name, None)
        return encode(fields)

    def decode_body(self, kv_transfer_params: Any) -> bytes:
        return encode(self._fields | {"kv_transfer_params": kv_transfer_params})


def _scores_prompt(fields: dict[str, Any]) -> bool:
    """Such a prompt has to be computed where the response is made."""
    if fields.get("prompt_logprobs") is not None:
        return True
    return bool(fields.get("echo")) and (fields.get("logprobs") is not None or fields.get("max_tokens") == 0)


def _is_cut_to_fit(fields: dict[str, Any]) -> bool:
    """What is left of such a prompt depends on the output's limit, which is another on the prefill instance."""
    return fields.get("truncate_prompt_tokens") == -1 or fields.get("truncation") == "auto"


def _has_several_prompts(fields: dict[str, Any]) -> bool:
    """A lease has room for one."""
    prompt = fields.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
