"""Reads a body's fields into its type, and decides what becomes of the fields that the type lacks.

One that would have changed the answer is refused, with the way to get its effect. So is a misspelling of a real one.
Any other is ignored, because clients add fields faster than servers learn them.
"""

import logging
import re
from difflib import SequenceMatcher
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Struct

from headrace.errors import UserError, describe_mismatch
from headrace.sampling_params import StructuredOutputsParams
from headrace.server.errors import ApiError, FieldError

logger = logging.getLogger(__name__)

MAX_IGNORED_FIELDS = 128  # in one object
MAX_LOGGED_NAMES = 1024
_MAX_NAME_LENGTH = 64  # of a name that is logged, or compared with real ones
_NEAR = 0.86  # "max_token" is this like "max_tokens", and "prompt_id" is not this like "prompt".

AnyStruct = TypeVar("AnyStruct", bound=Struct)


class Fields(Struct, kw_only=True):
    """A body, or an object within one, whose fields are sorted by this module's rules."""

    hints: ClassVar[frozenset[str]] = frozenset()  # ignored here, whatever the tables below say of them


class _Lacking(NamedTuple):
    advice: str
    harmless: tuple[Any, ...] = ()  # values that ask for what happens anyway


_NO_STATE = "nothing is stored, so send the whole conversation each time"
_TEXT_ONLY = "only text is supported"
_NO_BEAMS = "ask for n choices with logprobs, and pick among them"
_USE_CHAT = "/v1/chat/completions has it"
_LACKING = {
    # OpenAI's and Anthropic's
    "audio": _Lacking(_TEXT_ONLY),
    "background": _Lacking("nothing is stored, so wait for the response or stream it", (False,)),
    "best_of": _Lacking(_NO_BEAMS, (1,)),
    "compaction": _Lacking("shorten the conversation in the client"),
    "container": _Lacking("the server runs no code, so offer a function tool that does"),
    "conversation": _Lacking(_NO_STATE),
    "mcp_servers": _Lacking("the server calls no tools, so offer theirs as function tools", ([],)),
    "modalities": _Lacking(_TEXT_ONLY, (["text"], [])),
    "moderation": _Lacking("moderate the text in the client"),
    "previous_response_id": _Lacking(_NO_STATE),
    "suffix": _Lacking("write the model's fill-in-the-middle tokens in the prompt", ("",)),
    "thread": _Lacking(_NO_STATE),
    "web_search_options": _Lacking("the server does not search, so offer a function tool that does"),
    # vLLM's
    "chat_template": _Lacking("start the server with --chat-template"),
    "disable_any_whitespace": _Lacking("a regex or a grammar can fix the whitespace", (False,)),
    "ec_transfer_params": _Lacking(_TEXT_ONLY, ({},)),
    "enable_response_messages": _Lacking("the output items hold the whole reply", (False,)),
    "logprob_token_ids": _Lacking("ask for the top logprobs, or score a prompt that ends in the token", ([],)),
    "previous_input_messages": _Lacking("send the whole conversation as input", ([],)),
    "prompt_embeds": _Lacking("send text or token ids"),
    "repetition_detection": _Lacking("use repetition_penalty or max_tokens"),
    "return_assistant_tokens_mask": _Lacking("apply the chat template in transformers", (False,)),
    "return_token_offsets": _Lacking("echo with logprobs gives text_offset in /v1/completions", (False,)),
    "return_weight_versions": _Lacking("the weights never change while the server runs", (False,)),
    "structural_tag": _Lacking("use a grammar, or strict tools"),
    "thinking_token_budget": _Lacking("use reasoning_effort or max_tokens", (-1,)),
    "use_beam_search": _Lacking(_NO_BEAMS, (False,)),
    "vllm_xargs": _Lacking("there are no custom logits processors; see logit_bias and allowed_token_ids", ({},)),
    "watermarking": _Lacking("leave it out for unmarked text", (False,)),
    "whitespace_pattern": _Lacking("a regex or a grammar can fix the whitespace"),
    # SGLang's, which vllm-router adds to every request
    "no_stop_trim": _Lacking("use include_stop_str_in_output", (False,)),
    "return_hidden_states": _Lacking("only tokens and logprobs are returned", (False,)),
    "separate_reasoning": _Lacking("/v1/completions gives the reply unparsed", (True,)),
    "stream_reasoning": _Lacking("use include_reasoning", (True,)),
    # Those that only some routes have
    "documents": _Lacking(_USE_CHAT, ([],)),
    "echo": _Lacking(_USE_CHAT, (False,)),
    "n": _Lacking(_USE_CHAT, (1,)),
    "prompt_logprobs": _Lacking(_USE_CHAT),
    "return_token_ids": _Lacking(_USE_CHAT, (False,)),
    # An argument of OpenAI's client, sent by mistake
    "extra_body": _Lacking("put its fields in the body itself", ({},)),
}

# Other routes' and other servers' names for one thing. A refusal points to the first that the body's type has.
_SYNONYMS = [
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens"),
    ("min_tokens", "min_new_tokens"),
    ("stop", "stop_sequences"),
    ("repetition_penalty", "repeat_penalty"),
    ("top_logprobs", "logprobs"),
    ("input", "messages", "prompt"),
    ("instructions", "system", "messages"),
    ("tools", "functions"),
    ("tool_choice", "function_call", "parallel_tool_calls"),
    ("response_format", "text", "output_config", "output_format"),
    ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar", "regex"),
    ("json_schema", "schema", "json", "response_format"),
    ("reasoning_effort", "reasoning", "thinking", "enable_thinking"),
]
_SWITCHES = ("thinking", "enable_thinking")  # For any other synonym, a false or empty value asks for nothing.


class FieldReader:
    """Checks bodies against their types, and logs the name of each field that it ignores, once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def parse(self, fields: dict[str, Any], kind: type[AnyStruct]) -> AnyStruct:
        """A null stands for the default."""
        return convert(self._known(fields, kind, path=""), kind)

    def _known(self, fields: dict[str, Any], kind: type[Struct], path: str) -> dict[str, Any]:
        nested_types = _nested_types(kind)
        known = {}
        num_ignored = 0
        for name, value in fields.items():
            if value is None:
                continue
            if name in nested_types and isinstance(value, dict):
                known[name] = self._known(value, nested_types[name], path=f"{path}{name}.")
            elif name in kind.__struct_fields__:
                known[name] = value
            elif advice := _advice(name, value, kind):
                raise ApiError(400, f"Headrace does not support the field {path}{name}: {advice}", param=path + name)
            elif (num_ignored := num_ignored + 1) > MAX_IGNORED_FIELDS:
                raise UserError(f"{path.rstrip('.') or 'the body'} has more than {MAX_IGNORED_FIELDS} unknown fields")
            else:
                self._log(path + name[:_MAX_NAME_LENGTH])
        return known

    def _log(self, name: str) -> None:
        if name in self._logged or len(self._logged) >= MAX_LOGGED_NAMES:
            return
        self._logged.add(name)
        logger.info("Ignoring the request field %a, now and in later requests", name)
        if len(self._logged) == MAX_LOGGED_NAMES:
            logger.info("No more ignored fields will be named")


def convert(fields: dict[str, Any], kind: type[AnyStruct]) -> AnyStruct:
    try:
        return msgspec.convert(fields, kind, strict=False)  # vLLM takes 4.0 and "4" for 4.
    except msgspec.ValidationError as error:
        message = describe_mismatch(error)
        named = [name for name in kind.__struct_fields__ if re.search(rf"(?<![\w.]){name}\b", message)]
        raise FieldError(message, fields=named) from None


@cache
def _nested_types(kind: type[Struct]) -> dict[str, type[Struct]]:
    """The type of each field that may hold an object whose own fields are to be sorted."""
    nested: dict[str, type[Struct]] = {}
    for field in msgspec.structs.fields(kind):
        for option in (field.type, *get_args(field.type)):
            if isinstance(option, type) and issubclass(option, Fields | StructuredOutputsParams):
                nested[field.name] = option
    return nested


def _advice(name: str, value: Any, kind: type[Struct]) -> str | None:
    """What to do in place of sending a field that `kind` lacks, or None if the field can be ignored."""
    if name in getattr(kind, "hints", ()) or len(name) > _MAX_NAME_LENGTH:
        return None
    if lacking := _LACKING.get(name):
        return None if value in lacking.harmless else lacking.advice
    if synonyms := [each for group in _SYNONYMS if name in group for each in group]:
        if not value and name not in _SWITCHES:
            return None
        if ours := [each for each in synonyms if each in kind.__struct_fields__]:
            return f"use {ours[0]}"
        return "it has no meaning here"
    if meant := _nearest(name, kind.__struct_fields__):
        return f"did you mean {meant}?"
    return None


@lru_cache(1024)
def _nearest(name: str, real_names: tuple[str, ...]) -> str | None:
    likeness = {real: _likeness(_letters(name), _letters(real)) for real in real_names}
    nearest = max(likeness, key=likeness.__getitem__)
    return nearest if likeness[nearest] >= _NEAR else None


def _likeness(name: str, real: str) -> float:
    if sorted(name) == sorted(real):  # Swapped letters count for too much in a short name.
        return 1.0
    if abs(len(name) - len(real)) > len(real) // 3:
        return 0.0
    matcher = SequenceMatcher(None, name, real)
    return matcher.ratio() if matcher.quick_ratio() >= _NEAR else 0.0


def _letters(name: str) -> str:
    """So that "maxTokens" and "max-tokens" are "max_tokens"."""
    return "".join(filter(str.isalnum, name.lower()))
