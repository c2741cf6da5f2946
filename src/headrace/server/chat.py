"""Turns a chat, from whichever API, into checked work for the engine."""

from concurrent.futures import CancelledError
from dataclasses import dataclass
from threading import Event

from headrace.errors import UserError
from headrace.frontend import harmony, harmony_grammar
from headrace.frontend.renderer import Prompt
from headrace.frontend.reply import ReplyParser
from headrace.frontend.tool_grammar import tool_grammar
from headrace.frontend.tools import Tools
from headrace.messages import Grammar, Reasoning
from headrace.sampling_params import SamplingParams
from headrace.server.chat_reply import ChatReply
from headrace.server.formatters import ChatFormatter, ServedPrompt
from headrace.server.generation import Generation
from headrace.server.model import ServedModel
from headrace.server.protocol import ChatBody
from headrace.server.responder import ChoicesResponder
from headrace.server.sending import Json
from headrace.structured_output.grammars import schema_of


@dataclass
class Chat:
    """A chat that is ready for the engine, with all that a response to it needs."""

    generation: Generation
    source: ServedPrompt
    replies: list[ChatReply]
    model_name: str
    kv_transfer_params: Json | None


def prepare_chat(model: ServedModel, body: ChatBody, cancelled: Event) -> ChoicesResponder:
    """For /v1/chat/completions."""
    chat = open_chat(model, body, cancelled)
    return ChoicesResponder(
        chat.generation,
        [ChatFormatter(reply, chat.source, body) for reply in chat.replies],
        body,
        model_name=chat.model_name,
        kv_transfer_params=chat.kv_transfer_params,
    )


def open_chat(model: ServedModel, body: ChatBody, cancelled: Event, *, output_must_fit: bool = True) -> Chat:
    """Stops early if `cancelled` is set."""
    params = _sampling_params(model, body)
    tools = _callable_tools(model, body)
    prompt = _read_prompt(model, body, tools=tools, params=params)
    if output_must_fit:
        model.check_context(prompt, body.output_limit)
    is_structured = params.structured_outputs is not None
    grammar = None
    if tools:
        grammar = _tool_grammar(model, body, tools=tools, prompt=prompt, params=params)
        params.structured_outputs = None  # The tools' grammar includes it.
    elif body.tools and harmony.is_harmony(prompt.reasoning):
        grammar = _grammar_without_calls(model, prompt.reasoning, params)
    if cancelled.is_set():
        raise CancelledError
    checked = model.input_processor.check_params(params, grammar)
    choices = model.input_processor.open(prompt, checked)
    kv_transfer_params = model.handoff.attach(body.kv_transfer_params, choices[0])
    generation = Generation(body.n, body.stream)
    generation.add(choices)

    replies = []
    for choice in choices:
        parser = None
        if tools or prompt.reasoning:
            parser = ReplyParser(prompt.reasoning, tools, verbatim=is_structured, num_earlier_calls=prompt.num_calls)
        reply = ChatReply(choice, parser, include_reasoning=body.include_reasoning, token_bytes=model.token_bytes)
        replies.append(reply)
    return Chat(
        generation=generation,
        source=ServedPrompt(prompt, choices[0], model.token_bytes, names_by_id=body.return_tokens_as_token_ids),
        replies=replies,
        model_name=model.names[0],
        kv_transfer_params=kv_transfer_params,
    )


def _sampling_params(model: ServedModel, body: ChatBody) -> SamplingParams:
    if body.top_logprobs and not body.logprobs:
        raise UserError("top_logprobs needs logprobs to be true")
    max_tokens = body.output_limit
    if max_tokens is None:
        max_tokens = model.checkpoint.generation.get("max_new_tokens")
    return body.sampling_params(max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)


def _callable_tools(model: ServedModel, body: ChatBody) -> Tools | None:
    """The request's tools, unless it has none or the model may call none."""
    tools = Tools(body.offered_tools(), model.tool_format, parallel=body.parallel_tool_calls)
    if tools.schemas and body.tool_mode != "none":
        return tools
    if body.tool_mode == "required":
        raise UserError("tool_choice asks for a call, and there are no tools")
    return None


def _read_prompt(model: ServedModel, body: ChatBody, *, tools: Tools | None, params: SamplingParams) -> Prompt:
    prompt = model.chat_prompt(body, params.truncates)
    model.input_processor.truncate(prompt, params)
    prompt.priority = body.priority
    prompt.cache_salt = body.cache_salt
    if tools:
        prompt.markup += tools.format.markup
    return prompt


def _grammar_without_calls(model: ServedModel, reasoning: Reasoning, params: SamplingParams) -> Grammar:
    """For gpt-oss with tool_choice "none". A call would end its reply, and leave it without an answer."""
    if params.min_tokens:
        raise UserError('min_tokens cannot be used with tool_choice "none" for gpt-oss; leave the tools out')
    return harmony_grammar.answer_grammar(reasoning, model.input_processor.added_tokens)


def _tool_grammar(
    model: ServedModel, body: ChatBody, *, tools: Tools, prompt: Prompt, params: SamplingParams
) -> Grammar | None:
    """What holds calls to their schemas, if a call is forced, a tool is strict, or the answer must be JSON."""
    only = body.forced_tool
    if only is not None and only not in tools.schemas:
        raise UserError(f"tool_choice names {only!r}, which is not among the tools")
    required = body.tool_mode == "required"
    answer = None
    if not required:
        tools.check_model_can_choose(prompt.shows_tools)
        if params.structured_outputs:
            answer = schema_of(params.structured_outputs)
            if answer is None:
                raise UserError("beside tools, structured_outputs must be JSON")
        elif not tools.strict:
            return None
    if harmony.is_harmony(prompt.reasoning):
        return harmony_grammar.call_grammar(
            tools,
            model.input_processor.added_tokens,
            reasoning=prompt.reasoning,
            only=only,
            required=required,
            answer=answer,
        )
    return tool_grammar(
        tools,
        model.input_processor.added_tokens,
        only=only,
        required=required,
        parallel=body.parallel_tool_calls,
        answer=answer,
    )
