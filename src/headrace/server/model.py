"""The served model as requests see it: its names, its chat template and its tokens."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from headrace.checkpoint import Checkpoint
from headrace.errors import PromptTooLongError, UserError
from headrace.frontend import harmony
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.renderer import Prompt
from headrace.frontend.template_traits import choose_tool_format, shows_tools
from headrace.frontend.tools import Tools
from headrace.sampling_params import Side
from headrace.server.bodies import check_embedded_json
from headrace.server.config import ServerConfig
from headrace.server.errors import ApiError
from headrace.server.handoff import Handoff
from headrace.server.protocol import ChatBody, DetokenizeBody, TokenizeBody


class ServedModel:
    def __init__(self, checkpoint: Checkpoint, config: ServerConfig) -> None:
        self.checkpoint = checkpoint
        self.names = config.served_model_name or [checkpoint.options.model]
        # The engine may lower this limit, once it knows how large the cache is.
        self.input_processor = InputProcessor(checkpoint, checkpoint.context_length)
        self.input_processor.max_output_tokens = checkpoint.max_output_tokens
        if config.reasoning_parser not in (None, "mistral", "openai_gptoss"):  # Their tags are always tokens.
            self.input_processor.can_reason = True
        self.handoff = Handoff(checkpoint.options)
        self.token_bytes = lru_cache(2**16)(self._token_bytes)
        self._literal_markers = config.literal_markers
        self._created = int(time.time())
        template = getattr(checkpoint.tokenizer, "chat_template", None)
        if isinstance(template, dict):  # The one for tools decides their format.
            template = template.get("tool_use") or template.get("default")
        self.chat_template = str(template or "")
        self.tool_format = choose_tool_format(self.chat_template, config.tool_call_parser)

    def describe_chat(self) -> str:
        """For the start-up log."""
        if not self.chat_template:
            return "no chat template, so only /v1/completions generates"
        reasoning = "no reasoning blocks"
        if tags := self.input_processor.reasoning_tags(self.chat_template):
            reasoning = f"reasoning in {tags.start} blocks"
        if tags == harmony.TAGS:
            reasoning = "reasoning on the analysis channel"
        if self.tool_format is None or not shows_tools(self.chat_template):
            return f"{reasoning}, tool calls only when forced"
        return f"{reasoning}, tool calls as {self.tool_format.name}"

    def card(self, name: str) -> dict[str, Any]:
        self.check_name(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "headrace",
            "root": self.checkpoint.options.model,
            "parent": None,
            "max_model_len": self.input_processor.max_model_len,
            "permission": [],
        }

    def anthropic_card(self, name: str) -> dict[str, Any]:
        self.check_name(name)
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC),
            "lifecycle": "active",
            "max_input_tokens": self.input_processor.max_model_len,
        }

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            names = " or ".join(map(repr, self.names))
            raise ApiError(404, f"the model {name!r} is not served here; use {names}")

    def check_context(self, prompt: Prompt, max_tokens: int | None) -> None:
        """Refuse a `max_tokens` that does not fit. `LLM` shortens the output instead."""
        length = len(prompt.token_ids)
        limit = self.input_processor.max_model_len
        if max_tokens is not None and length + max_tokens > limit:
            cause = f"the request needs {length + max_tokens}: {length} for the prompt and {max_tokens} for max_tokens"
            raise PromptTooLongError.because(cause, limit)

    def chat_prompt(self, body: ChatBody, truncates: Side | None = None) -> Prompt:
        check_embedded_json("tool calls' arguments", _arguments_in(body.messages))
        add_generation_prompt = body.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not body.continue_final_message
        return self.input_processor.chat_prompt(
            body.messages,
            self._literal_markers,
            truncates=truncates,
            for_parser=True,
            tools=body.offered_tools() or None,
            documents=body.documents,
            reasoning_effort=body.reasoning_effort,
            add_special_tokens=body.add_special_tokens,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=body.chat_template_kwargs,
        )

    def count_tokens(self, body: ChatBody) -> int:
        Tools(body.offered_tools(), self.tool_format)  # This checks them.
        return len(self.chat_prompt(body).token_ids)

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (body.messages is None):
            raise UserError("give either prompt or messages")
        if body.prompt is not None:
            tokens = self.input_processor.encode(body.prompt, body.add_special_tokens is not False)
        else:
            tokens = self.chat_prompt(body.as_chat()).token_ids
        token_strs = None
        if body.return_token_strs:
            token_strs = map(self.input_processor.tokenizer.backend.id_to_token, tokens)
        return {
            "count": len(tokens),
            "max_model_len": self.input_processor.max_model_len,
            "tokens": tokens,
            "token_strs": token_strs,
        }

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        return {"prompt": self.input_processor.decode(body.tokens)}

    def _token_bytes(self, token: int) -> bytes:
        if self.checkpoint.tokenizer is None:
            return b"token_id:%d" % token
        return self.checkpoint.tokenizer.token_bytes(token)


def _arguments_in(messages: list[dict[str, Any]]) -> Iterator[str]:
    """The arguments of earlier tool calls that are given as text. Calls of the wrong shape are refused later."""
    for message in messages:
        match message:
            case {"function_call": {"arguments": str(arguments)}}:
                yield arguments
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": str(arguments)}}:
                    yield arguments
