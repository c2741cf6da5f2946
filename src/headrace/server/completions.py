"""Turns a body for /v1/completions into checked work for the engine."""

from concurrent.futures import CancelledError
from threading import Event

from headrace.errors import UserError
from headrace.frontend.renderer import Prompt
from headrace.sampling_params import SamplingParams
from headrace.server.formatters import CompletionFormatter, ServedPrompt
from headrace.server.generation import Generation
from headrace.server.model import ServedModel
from headrace.server.protocol import CompletionBody
from headrace.server.responder import ChoicesResponder

DEFAULT_MAX_TOKENS = 16
MAX_BATCH_PROMPT_LOGPROBS = 2**22  # They are all kept until the response is sent. One prompt is bounded by the context.


def prepare_completion(model: ServedModel, body: CompletionBody, cancelled: Event) -> ChoicesResponder:
    """Stops early if `cancelled` is set."""
    params = body.sampling_params(
        max_tokens=DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=_num_prompt_logprobs(body),
    )
    checked = model.input_processor.check_params(params)
    generation = Generation(body.n, body.stream)
    formatters = []
    kv_transfer_params = None
    num_prompt_tokens = 0
    for given in body.prompts():
        if cancelled.is_set():
            raise CancelledError
        prompt = _read_prompt(model, body, given, params=params)
        num_prompt_tokens += len(prompt.token_ids)
        if body.num_prompts > 1 and params.prompt_logprobs is not None:
            _check_scores(num_prompt_tokens * (1 + params.prompt_logprobs))
        choices = model.input_processor.open(prompt, checked)
        if body.echo and prompt.text is None:
            prompt.text = _text_of(model, prompt.token_ids)
        if body.num_prompts == 1:  # The parameters have room for one prompt.
            kv_transfer_params = model.handoff.attach(body.kv_transfer_params, choices[0])
        generation.add(choices)
        source = ServedPrompt(prompt, choices[0], model.token_bytes, names_by_id=body.return_tokens_as_token_ids)
        formatters += [CompletionFormatter(choice, source, body) for choice in choices]
    return ChoicesResponder(
        generation,
        formatters,
        body,
        model_name=model.names[0],
        kv_transfer_params=kv_transfer_params,
    )


def _num_prompt_logprobs(body: CompletionBody) -> int | None:
    """`echo` scores the prompt too, if logprobs are asked for or nothing else is."""
    if not body.echo or (body.logprobs is None and body.max_tokens != 0):
        return body.prompt_logprobs
    if body.prompt_logprobs not in (None, body.logprobs):
        raise UserError("with echo, prompt_logprobs must equal logprobs")
    return body.logprobs or 0


def _read_prompt(model: ServedModel, body: CompletionBody, given: str | list[int], *, params: SamplingParams) -> Prompt:
    if isinstance(given, str):
        prompt = model.input_processor.text_prompt(given, body.add_special_tokens, params.truncates)
    else:
        prompt = Prompt(given)
    model.input_processor.truncate(prompt, params)
    prompt.priority = body.priority
    prompt.cache_salt = body.cache_salt
    model.check_context(prompt, body.max_tokens)
    return prompt


def _check_scores(count: int) -> None:
    if count > MAX_BATCH_PROMPT_LOGPROBS:
        raise UserError(f"the prompts have over {MAX_BATCH_PROMPT_LOGPROBS:,} logprobs in all; send fewer at once")


def _text_of(model: ServedModel, token_ids: list[int]) -> str:
    if model.checkpoint.tokenizer is None:
        return ""
    return model.input_processor.decode(token_ids)
