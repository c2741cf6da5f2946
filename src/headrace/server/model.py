"""The served model as requests see it: turns each kind of body into checked work or an answer."""

import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from headrace.checkpoint import Checkpoint
from headrace.engine.grammars import vocabulary_of
from headrace.errors import UserError
from headrace.frontend.input_processor import InputProcessor, Prompt
from headrace.frontend.reply import END_THINK, THINK, ReplyParser
from headrace.frontend.structured import schema_of
from headrace.frontend.tool_formats import FORMATS, format_of
from headrace.frontend.tools import Tools
from headrace.messages import Grammar
from headrace.sampling_params import SamplingParams
from headrace.server import protocol
from headrace.server.config import ServerConfig
from headrace.server.errors import ApiError
from headrace.server.generation import Generation
from headrace.server.handoff import Handoff
from headrace.server.protocol import ChatBody, CompletionBody, DetokenizeBody, NamedTool, TokenizeBody
from headrace.server.responses import ChatView, CompletionView, Responder


class ServedModel:
    def __init__(self, checkpoint: Checkpoint, config: ServerConfig) -> None:
        self.checkpoint, self._config = checkpoint, config
        self.names = config.served_model_name or [checkpoint.options.model]
        # The engine may lower this limit, once it knows how large the cache is.
        self.input_processor = InputProcessor(checkpoint, checkpoint.context_length)
        self.handoff = Handoff(checkpoint.options)
        self._created = int(time.time())
        if config.chat_template is not None:
            self._use_template(config.chat_template)
        self._template = str(getattr(checkpoint.tokenizer, "chat_template", None) or "")
        self.tool_format = FORMATS[config.tool_call_parser] if config.tool_call_parser else format_of(self._template)
        self._spell = lru_cache(2**16)(self._token_bytes)

    def describe_chat(self) -> str:
        if not self._template:
            return "no chat template, so only /v1/completions generates"
        reasoning = f"reasoning in {THINK} blocks" if self.input_processor.can_reason else "no reasoning blocks"
        tools = f"tool calls as {self.tool_format.name}" if "tools" in self._template else "tool calls only when forced"
        return f"{reasoning}, {tools}"

    def card(self, name: str) -> dict[str, Any]:
        self.check_name(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "headrace"}
        return card | {"root": self.checkpoint.options.model, "max_model_len": self.input_processor.max_model_len}

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            raise ApiError(404, f"the model {name!r} is not served here; use {' or '.join(map(repr, self.names))}")

    def complete(self, body: CompletionBody) -> Responder:
        prompts = _prompts_of(body)
        scored = body.prompt_logprobs
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            if scored not in (None, body.logprobs):
                raise UserError("with echo, prompt_logprobs must equal logprobs")
            scored = body.logprobs or 0
        max_tokens = 16 if body.max_tokens is None else body.max_tokens
        params = body.sampling_params(max_tokens=max_tokens, logprobs=body.logprobs, prompt_logprobs=scored)
        generation, views, held = Generation(body.stream), [], None
        for given in prompts:
            if isinstance(given, str):
                prompt = Prompt(self.input_processor.encode(given, body.add_special_tokens), given, body.cache_salt)
            else:
                prompt = Prompt(given, None, body.cache_salt)
            self._check_room(prompt, params, body.max_tokens)
            choices = self.input_processor.open(prompt, params, score_each=True)
            if body.echo and prompt.text is None:
                prompt.text = (
                    self.input_processor.decode(prompt.token_ids) if self.checkpoint.tokenizer is not None else ""
                )
            if len(prompts) == 1:  # The parameters have room for one prompt.
                held = self.handoff.attach(body.kv_transfer_params, choices[0])
            generation.add(choices, len(prompt.token_ids))
            views += [CompletionView(choice, prompt, body, self._spell) for choice in choices]
        return Responder(generation, views, body, self.names[0], held)

    def chat(self, body: ChatBody) -> Responder:
        if body.top_logprobs and not body.logprobs:
            raise UserError("top_logprobs needs logprobs to be true")
        if body.reasoning_effort is not None:
            if "reasoning_effort" not in self._template:
                raise UserError("this model's chat template has no reasoning_effort; see chat_template_kwargs")
            body.chat_template_kwargs["reasoning_effort"] = body.reasoning_effort
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        params = body.sampling_params(
            max_tokens=self.checkpoint.generation.get("max_new_tokens") if max_tokens is None else max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        tools = Tools(body.tools or [], self.tool_format)
        prompt = self._chat_prompt(body)
        self._check_room(prompt, params, max_tokens)
        calling = tools if tools.schemas and body.tool_choice != "none" else None
        verbatim, grammar = params.structured_outputs is not None, None
        if calling:
            grammar, params.structured_outputs = self._tool_grammar(body, calling, prompt, params), None
        elif body.tool_choice not in ("none", "auto"):
            raise UserError("tool_choice asks for a call, and there are no tools")
        prompt.cache_salt, prompt.markup = body.cache_salt, THINK + END_THINK + (tools.format.markup if calling else "")
        generation, choices = (
            Generation(body.stream),
            self.input_processor.open(prompt, params, grammar, score_each=True),
        )
        held = self.handoff.attach(body.kv_transfer_params, choices[0])
        generation.add(choices, len(prompt.token_ids))
        views = [ChatView(choice, prompt, body, self._spell) for choice in choices]
        for view in views if calling or prompt.reasoning else ():
            view.parser = ReplyParser(prompt.reasoning, calling, verbatim)
        return Responder(generation, views, body, self.names[0], held)

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (body.messages is None):
            raise UserError("give either prompt or messages")
        if body.prompt is not None:
            tokens = self.input_processor.encode(body.prompt, body.add_special_tokens is not False)
        elif body.add_special_tokens:
            raise UserError("add_special_tokens does not apply to messages: the chat template adds them")
        else:
            tokens = self._chat_prompt(body).token_ids
        pieces = self.input_processor.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        limit = self.input_processor.max_model_len
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        return {"prompt": self.input_processor.decode(body.tokens)}

    def _use_template(self, path: str) -> None:
        try:
            self.input_processor.tokenizer.chat_template = template = (
                Path(path).expanduser().read_text(encoding="utf-8")
            )
            probe = "Does the template show this?"
            if not template or probe not in str(
                self.input_processor.chat_prompt([{"role": "user", "content": probe}]).text
            ):
                raise UserError("it leaves the user's message out of the prompt")
        except (OSError, ValueError) as error:
            raise UserError(f"cannot use {path} as a chat template in UTF-8: {error}") from None

    def _chat_prompt(self, body: ChatBody | TokenizeBody) -> Prompt:
        opens_turn = body.add_generation_prompt
        return self.input_processor.chat_prompt(
            body.messages or [],
            self._config.literal_markers,
            tools=body.tools or None,
            add_generation_prompt=not body.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=body.chat_template_kwargs,
        )

    def _tool_grammar(self, body: ChatBody, tools: Tools, prompt: Prompt, params: SamplingParams) -> Grammar | None:
        only = body.tool_choice.function.name if isinstance(body.tool_choice, NamedTool) else None
        required, answer = body.tool_choice != "auto", None
        if only is not None and only not in tools.schemas:
            raise UserError(f"tool_choice names {only!r}, which is not among the tools")
        if not required and next(iter(tools.schemas)) not in str(prompt.text):
            raise UserError(
                "this model's chat template leaves tools out of the prompt, so the model cannot choose one; "
                'name one in tool_choice, use "required", or start the server with --chat-template'
            )
        if not required and params.structured_outputs and (answer := schema_of(params.structured_outputs)) is None:
            raise UserError("beside tools, structured_outputs must be JSON")
        if not (required or tools.any_strict or answer is not None):
            return None
        added, parallel = self.input_processor.added_tokens, body.parallel_tool_calls
        return tools.grammar(added, only=only, required=required, parallel=parallel, answer=answer)

    def _check_room(self, prompt: Prompt, params: SamplingParams, asked: int | None) -> None:
        """`LLM` shortens an output to fit. A client that has named a length is told instead."""
        length, limit = len(prompt.token_ids), self.input_processor.max_model_len
        if asked is not None and length + asked > limit:
            raise UserError(
                f"this model's maximum context length is {limit} tokens, and the request needs {length + asked}: "
                f"{length} for the prompt and {asked} for max_tokens"
            )
        if params.logprobs is not None or params.prompt_logprobs is not None:
            self._spell(0)  # If tokens cannot be spelled, the request should fail now.

    def _token_bytes(self, token: int) -> bytes:
        if self.checkpoint.tokenizer is None:
            return b"token_id:%d" % token
        return vocabulary_of(self.checkpoint).spell(token)


def _prompts_of(body: CompletionBody) -> list[Any]:
    given = body.prompt
    is_one = isinstance(given, str) or all(isinstance(each, int) for each in given)
    prompts: list[Any] = [given] if is_one else list(given)
    if len(prompts) * body.n > protocol.MAX_SEQUENCES:
        raise UserError(f"{len(prompts)} prompts with n of {body.n} pass the limit of {protocol.MAX_SEQUENCES} choices")
    if any(isinstance(each, int) for each in prompts):
        raise UserError("prompt must be text, token ids, or a list of either")
    return prompts
