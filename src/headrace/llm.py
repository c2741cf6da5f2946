"""The offline interface: an engine in the caller's process."""

import inspect
import logging
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self

from headrace.config import EngineConfig
from headrace.engine import Engine
from headrace.engine.arg_utils import EngineArgs
from headrace.engine.training import TrainingControls
from headrace.errors import UserError
from headrace.frontend.input_processor import CheckedParams
from headrace.frontend.local_engine import check_not_forked, is_forked, refuse_if_set, start_engine, with_tokenization
from headrace.frontend.offline_metrics import Metric, Totals
from headrace.frontend.output_builder import OutputBuilder, token_decoder
from headrace.frontend.output_processor import Choice
from headrace.frontend.outputs import RequestOutput
from headrace.frontend.renderer import Prompt
from headrace.frontend.template_traits import Message
from headrace.inputs import PromptType
from headrace.progress import progress_bar
from headrace.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
Run = Generator[tuple[Choice, str], None, None]  # each choice that has advanced, with its new text

_BUSY = "this LLM is already generating; pass all the prompts to one call"


class LLM:
    """Generates text with one model. The options are the fields of `EngineConfig`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        options.setdefault("seed", 0)  # A script repeats its output, as in vLLM.
        config = EngineConfig.from_options(model=os.fspath(model), **options)
        engine, self._input_processor = start_engine(config)
        self._engine: Engine | None = engine
        self._controls = TrainingControls(engine)
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self._runs_lock = threading.RLock()
        self._needs_reset = False
        self._totals = Totals(config.model)
        self._decode_token = token_decoder(engine.checkpoint.tokenizer)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priority = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        lora_request: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt. If any prompt is refused, none is run."""
        refuse_if_set(lora_request=lora_request, mm_processor_kwargs=mm_processor_kwargs)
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
        lora_request: None = None,
        mm_processor_kwargs: None = None,
        chat_template_content_format: str = "auto",  # The template itself shows which it takes.
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list. `render_chat` lists the template options."""
        refuse_if_set(lora_request=lora_request, mm_processor_kwargs=mm_processor_kwargs)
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
        with closing(self.stream_chat_steps(messages, sampling_params, **template_options)) as steps:
            for _, text in steps:
                if text:
                    yield text

    def stream_chat_steps(
        self, messages: list[Message], sampling_params: SamplingParams | None = None, **template_options: Any
    ) -> Generator[tuple[Choice, str], None, None]:
        """The same, as the answer so far and its new text after each step. `headrace chat` counts tokens by it."""
        params = sampling_params or self._input_processor.default_params
        if params.n != 1:
            raise UserError("stream_chat yields one answer, so n must be 1")
        prompt = self._input_processor.chat_prompt(messages, truncates=params.truncates, **template_options)
        (choice,) = self._input_processor.open(prompt, self._check_params(params))
        with closing(self._start([choice])) as run:
            for _, text in run:
                if choice.finish_reason == "error":
                    raise choice.exception()
                yield choice, text
                check_not_forked()
        if not choice.finish_reason:
            raise RuntimeError("this LLM was closed before the answer ended")

    def update_weights(self, weights: Any) -> None:
        """Replace the weights with a folder's, or replace some or all of them with named tensors.

        Tensors come as a mapping or as pairs. They are whole, not shards, and may be on any device.
        """
        with self._idle_controls() as controls:
            controls.update_weights(weights)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Forget every cached prefix. With `reset_connector`, those in the pool no longer hit either."""
        with self._idle_controls() as controls:
            controls.reset_prefix_cache(reset_connector)
        return True

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """Give up the cache's memory. Level 1 also moves the weights to the host, and level 2 discards them.

        The other arguments have no effect: no request is running, and the pool's keys follow the weights.
        """
        with self._idle_controls() as controls:
            controls.sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> bool:
        """Take back the memory of "weights", of "kv_cache", or by default of both. Returns whether all is awake."""
        with self._idle_controls() as controls:
            controls.wake_up(tags)
        return not self.is_sleeping()

    def is_sleeping(self) -> bool:
        return self._controls.is_sleeping

    def get_metrics(self) -> list[Metric]:
        """Counters over the calls that have ended without an exception."""
        return self._totals.snapshot()

    def get_tokenizer(self) -> Any:
        return self._input_processor.tokenizer.for_transformers

    def get_default_sampling_params(self) -> SamplingParams:
        return self._input_processor.default_params.with_defaults({})

    @property
    def engine(self) -> Engine:
        check_not_forked()
        if self._engine is None:
            raise RuntimeError("this LLM is closed")
        return self._engine

    def close(self) -> None:
        """End any stream that is half read, and free the weights and the cache."""
        if self._engine is None or is_forked():  # A fork's engine is its parent's to close.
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

    @contextmanager
    def _idle_controls(self) -> Iterator[TrainingControls]:
        engine = self.engine
        with self._runs_lock:  # No run may start meanwhile.
            if self._open_runs():
                raise RuntimeError("this LLM is generating; let it finish, or close its stream, first")
            if self._needs_reset:
                engine.reset()
                self._needs_reset = False
            yield self._controls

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
        distinct = {id(each): each for each in params}
        changed = {key: with_tokenization(each, tokenization_kwargs) for key, each in distinct.items()}
        return [changed[id(each)] for each in params]

    def _complete(
        self, prompts: list[Prompt], params: Sequence[SamplingParams], show_progress: bool
    ) -> list[RequestOutput]:
        check_not_forked()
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
        return [
            OutputBuilder(str(group[0].request.id), prompt, group, self._decode_token).whole()
            for prompt, group in zip(prompts, groups)
        ]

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
        with self._runs_lock:
            self._controls.prepare()
        stats_before = engine.stats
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
            if not is_forked() and not sys.is_finalizing():  # Otherwise no thread would answer.
                for request_id in live:
                    engine.abort(request_id)
        except BaseException:  # Ctrl-C can land anywhere within a step.
            engine.reset()
            self._needs_reset = False
            raise
        self._needs_reset = False
        self._totals.add(choices, stats_before, engine.stats)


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
