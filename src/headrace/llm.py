"""The offline interface: an engine in the caller's process."""

import functools
import inspect
import logging
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, ClassVar, Self

import msgspec

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine import Engine
from headrace.errors import UserError
from headrace.frontend.input_processor import CheckedParams, InputProcessor, Prompt
from headrace.frontend.output_processor import Choice
from headrace.frontend.outputs import CompletionOutput, RequestOutput, by_token
from headrace.frontend.template_traits import Message
from headrace.progress import progress_bar
from headrace.sampling_params import SamplingParams
from headrace.workers.nodes import run_node

logger = logging.getLogger(__name__)

PromptInput = str | dict[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
Run = Generator[tuple[Choice, str], None, None]  # each choice that has advanced, with its new text

_TOKENIZATION_KWARGS = {"truncate_prompt_tokens", "truncation_side"}
_BUSY = "this LLM is already generating; pass all the prompts to one call"


class LLM:
    """Generates text with one model. The options are the fields of `EngineConfig`."""

    _process: ClassVar[int | None] = None  # the id of the process that made the first one

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options.setdefault("seed", 0)  # A script repeats its output, as in vLLM.
        config = EngineConfig.from_options(model=os.fspath(model), **options)
        if config.kv_role:
            raise UserError("kv_role is an option of `headrace serve`: the handoff runs over HTTP")
        if config.node_rank:  # Every machine can run the same script: only machine 0 gets past this.
            run_node(config)
            sys.exit()
        LLM._process = LLM._process or os.getpid()
        self._check_not_forked()
        checkpoint = Checkpoint(config)
        # This comes first, so that a fault in the small files is found before the weights load.
        self._input_processor = InputProcessor(checkpoint, checkpoint.context_length)
        self._engine: Engine | None = Engine(checkpoint)
        self._input_processor.max_model_len = self._engine.max_model_len
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self._runs_lock = threading.RLock()
        self._needs_reset = False
        tokenizer = checkpoint.tokenizer
        decode = functools.cache(lambda token: tokenizer.decode([token]) if tokenizer else None)
        self._by_token = functools.partial(by_token, decode=decode)

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priority = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt. If any prompt is refused, none is run."""
        if isinstance(prompts, str | dict):
            prompts = [prompts]
        prompts = list(prompts)
        params = self._params_for_each(len(prompts), sampling_params, tokenization_kwargs)
        tokenized = [self._input_processor.read_prompt(prompt, each.truncates) for prompt, each in zip(prompts, params)]
        _set_priorities(tokenized, priority)
        return self._complete(tokenized, params, use_tqdm)

    def chat(
        self,
        messages: list[Message] | list[list[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        priority: Priority = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list. `render_chat` lists the template options."""
        is_batch = bool(messages) and isinstance(messages[0], list)
        conversations: list[Any] = messages if is_batch else [messages]
        params = self._params_for_each(len(conversations), sampling_params, tokenization_kwargs)
        prompts = [
            self._input_processor.chat_prompt(conversation, truncates=each.truncates, **template_options)
            for conversation, each in zip(conversations, params)
        ]
        _set_priorities(prompts, priority)
        return self._complete(prompts, params, use_tqdm)

    def stream_chat(
        self, messages: list[Message], sampling_params: SamplingParams | None = None, **template_options: Any
    ) -> Generator[str, None, None]:
        """Yield one answer's text as it is made. Closing the generator stops the work."""
        params = sampling_params or self._input_processor.default_params
        if params.n != 1:
            raise UserError("stream_chat yields one answer, so n must be 1")
        prompt = self._input_processor.chat_prompt(messages, truncates=params.truncates, **template_options)
        (choice,) = self._input_processor.open(prompt, self._check_params(params))
        with closing(self._start([choice])) as run:
            for _, text in run:
                if choice.finish_reason == "error":
                    kind = UserError if choice.is_user_error else RuntimeError
                    raise kind(choice.error)
                if text:
                    yield text
                    self._check_not_forked()
        if not choice.finish_reason:
            raise RuntimeError("this LLM was closed before the answer ended")

    def get_tokenizer(self) -> Any:
        return self._input_processor.tokenizer.for_transformers

    def get_default_sampling_params(self) -> SamplingParams:
        return self._input_processor.default_params.with_defaults({})

    @property
    def engine(self) -> Engine:
        self._check_not_forked()
        if self._engine is None:
            raise RuntimeError("this LLM is closed")
        return self._engine

    def close(self) -> None:
        """End any stream that is half read, and free the weights and the cache."""
        if self._engine is None or self._is_forked():  # A fork's engine is its parent's to close.
            return
        for run in self._open_runs():
            run.close()
        engine = self._engine
        self._engine = None
        engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _is_forked() -> bool:
        return LLM._process != os.getpid()

    def _check_not_forked(self) -> None:
        """A fork has none of its parent's threads, and would wait for them for ever."""
        if self._is_forked():
            raise RuntimeError(
                "an LLM cannot run in a process that was forked after an LLM had been made; "
                'start the process with multiprocessing\'s "spawn" method, and make the LLM there'
            )

    def _params_for_each(
        self, num_prompts: int, params: Params, tokenization_kwargs: dict[str, Any] | None
    ) -> Sequence[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or self._input_processor.default_params] * num_prompts
        if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
            raise UserError("sampling_params must be a headrace.SamplingParams or a list of them")
        if len(params) != num_prompts:
            raise UserError(f"there are {num_prompts} prompts and {len(params)} sampling_params")
        if not tokenization_kwargs:
            return params
        if unknown := tokenization_kwargs.keys() - _TOKENIZATION_KWARGS:
            raise UserError(f"Headrace does not support {', '.join(sorted(unknown))} in tokenization_kwargs")
        distinct = {id(each): each for each in params}
        changed = {key: msgspec.structs.replace(each, **tokenization_kwargs) for key, each in distinct.items()}
        return [changed[id(each)] for each in params]

    def _complete(
        self, prompts: list[Prompt], params: Sequence[SamplingParams], show_progress: bool
    ) -> list[RequestOutput]:
        self._check_not_forked()
        groups = self._open(prompts, params)
        choices = [choice for group in groups for choice in group]
        with (
            progress_bar("Generating", len(choices), show_progress) as advance,
            closing(self._start(choices)) as run,
        ):
            for choice, _ in run:
                if choice.finish_reason:
                    advance()
        _log_errors(groups)
        return [self._request_output(prompt, group) for prompt, group in zip(prompts, groups)]

    def _open(self, prompts: list[Prompt], params: Sequence[SamplingParams]) -> list[list[Choice]]:
        """Check each prompt with its settings, and return its `n` choices."""
        groups = []
        checked: dict[int, CheckedParams] = {}  # by identity, since prompts often share their settings
        for index, (prompt, each) in enumerate(zip(prompts, params)):
            try:
                if id(each) not in checked:
                    checked[id(each)] = self._check_params(each)
                groups.append(self._input_processor.open(prompt, checked[id(each)]))
            except UserError as error:
                raise type(error)(f"prompt {index}: {error}") from None
        return groups

    def _check_params(self, params: SamplingParams) -> CheckedParams:
        checked = self._input_processor.check_params(params)
        if checked.grammar:
            grammars = self.engine.grammars
            with self._runs_lock:  # No run may start meanwhile.
                if self._open_runs():
                    raise RuntimeError(_BUSY)
                try:
                    grammars.check(checked.grammar)
                except KeyboardInterrupt:  # It may have cut a message short.
                    grammars.reset()
                    raise
        return checked

    def _open_runs(self) -> list[Run]:
        """The runs that have begun and not ended. Unlike a flag, this is right wherever Ctrl-C has landed."""
        states = inspect.GEN_RUNNING, inspect.GEN_SUSPENDED
        with self._runs_lock:
            return [run for run in self._runs if inspect.getgeneratorstate(run) in states]

    def _start(self, choices: list[Choice]) -> Run:
        run = self._run(self.engine, choices)
        with self._runs_lock:
            self._runs.add(run)
        return run

    def _run(self, engine: Engine, choices: list[Choice]) -> Run:
        if len(self._open_runs()) > 1:
            raise RuntimeError(_BUSY)
        if self._needs_reset:  # A second Ctrl-C has cut short the recovery from the first.
            engine.reset()
        self._needs_reset = True
        live = {choice.request.id: choice for choice in choices}
        try:
            for choice in choices:
                engine.add(choice.request)
            while live:
                for update in engine.step():
                    choice = live[update.id]
                    text = choice.process_update(update)
                    if choice.finish_reason:
                        engine.abort(update.id)
                        del live[update.id]
                    yield choice, text
        except GeneratorExit:
            if not self._is_forked() and not sys.is_finalizing():  # Otherwise no thread would answer.
                for request_id in live:
                    engine.abort(request_id)
        except BaseException:  # Ctrl-C can land anywhere within a step.
            engine.reset()
            self._needs_reset = False
            raise
        self._needs_reset = False

    def _request_output(self, prompt: Prompt, choices: list[Choice]) -> RequestOutput:
        first = choices[0]
        prompt_logprobs = None
        if first.params.prompt_logprobs is not None:
            prompt_logprobs = [None, *map(self._by_token, first.prompt_logprobs)]
        return RequestOutput(
            request_id=str(first.request.id),
            prompt=prompt.text,
            prompt_token_ids=list(prompt.token_ids),
            prompt_logprobs=prompt_logprobs,
            outputs=[self._completion_output(index, choice) for index, choice in enumerate(choices)],
            finished=True,
            num_cached_tokens=first.num_cached_tokens,
        )

    def _completion_output(self, index: int, choice: Choice) -> CompletionOutput:
        logprobs = cumulative_logprob = None
        if choice.params.logprobs is not None:
            logprobs = [self._by_token(entry) for entry in choice.logprobs]
            cumulative_logprob = sum(entry.logprob for entry in choice.logprobs)
        return CompletionOutput(
            index=index,
            text=choice.text,
            token_ids=choice.token_ids,
            cumulative_logprob=cumulative_logprob,
            logprobs=logprobs,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )


def _set_priorities(prompts: list[Prompt], priority: Priority) -> None:
    if priority is None:
        return
    if not isinstance(priority, Sequence):
        priority = [priority] * len(prompts)
    if len(priority) != len(prompts):
        raise UserError(f"there are {len(prompts)} prompts and {len(priority)} priorities")
    for prompt, each in zip(prompts, priority):
        prompt.priority = each


def _log_errors(groups: list[list[Choice]]) -> None:
    """Name each cause once, with the prompts that it has ended."""
    prompts_by_cause = defaultdict(set)
    for index, group in enumerate(groups):
        for choice in group:
            if choice.error:
                prompts_by_cause[choice.error].add(index)
    for cause, prompts in prompts_by_cause.items():
        logger.error('Prompts %s ended with finish_reason "error": %s', sorted(prompts), cause)
