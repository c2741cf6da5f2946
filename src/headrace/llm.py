"""The offline interface: an engine in the caller's process."""

import functools
import logging
import os
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, Self

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine import Engine
from headrace.engine.nodes import run_node
from headrace.errors import UserError
from headrace.frontend.chat import Message
from headrace.frontend.choice import Choice
from headrace.frontend.input_processor import InputProcessor, Prompt
from headrace.frontend.outputs import CompletionOutput, RequestOutput, by_token
from headrace.progress import progress_bar
from headrace.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

PromptInput = str | dict[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Generates text with one model. The options are the fields of `EngineConfig`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(model=os.fspath(model), **options)
        if config.kv_role:
            raise UserError("kv_role is an option of `headrace serve`: the handoff runs over HTTP")
        if config.node_rank:  # Every machine can run the same script: only machine 0 gets past this line.
            run_node(config)
            sys.exit()
        checkpoint = Checkpoint(config)
        self._engine: Engine | None = Engine(checkpoint)
        self._input_processor = InputProcessor(checkpoint, self._engine.max_model_len)
        self._busy = threading.Lock()
        tokenizer = checkpoint.tokenizer
        spell = functools.cache(lambda token: tokenizer and tokenizer.decode([token]))
        self._by_token = functools.partial(by_token, spell=spell)

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Complete each prompt. If any prompt is refused, none is run."""
        prompts = [prompts] if isinstance(prompts, str | dict) else prompts
        return self._complete(
            [self._input_processor.read_prompt(prompt) for prompt in prompts], sampling_params, use_tqdm
        )

    def chat(
        self,
        messages: list[Message] | list[list[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list. `render_chat` lists the template options."""
        conversations: list[Any] = messages if messages and isinstance(messages[0], list) else [messages]
        prompts = [
            self._input_processor.chat_prompt(conversation, **template_options) for conversation in conversations
        ]
        return self._complete(prompts, sampling_params, use_tqdm)

    def stream_chat(
        self, messages: list[Message], sampling_params: SamplingParams | None = None, **template_options: Any
    ) -> Generator[str, None, None]:
        """Yield one answer's text as it is made. Closing the generator stops the work."""
        params = sampling_params or self._input_processor.default_params
        if params.n != 1:
            raise UserError("stream_chat yields one answer, so n must be 1")
        prompt = self._input_processor.chat_prompt(messages, **template_options)
        with closing(self._run(self._input_processor.open(prompt, params))) as run:
            for choice, text in run:
                if choice.finish_reason == "error":
                    raise RuntimeError(choice.error)
                if text:
                    yield text

    def get_tokenizer(self) -> Any:
        return self._input_processor.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return self._input_processor.default_params.with_defaults({})

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("this LLM is closed")
        return self._engine

    def close(self) -> None:
        """Free the weights and the cache."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, prompts: list[Prompt], params: Params, show_progress: bool) -> list[RequestOutput]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or self._input_processor.default_params] * len(prompts)
        if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
            raise UserError("sampling_params must be a headrace.SamplingParams or a list of them")
        if len(params) != len(prompts):
            raise UserError(f"there are {len(prompts)} prompts and {len(params)} sampling_params")
        groups = []
        for index, (prompt, each) in enumerate(zip(prompts, params)):
            try:
                groups.append(self._input_processor.open(prompt, each))
            except ValueError as error:
                raise UserError(f"prompt {index}: {error}") from None
        choices = [choice for group in groups for choice in group]
        with (
            progress_bar("Generating", len(choices), show_progress) as advance,
            closing(self._run(choices)) as run,
        ):
            for choice, _ in run:
                if choice.finish_reason:
                    advance()
        for cause in {choice.error for choice in choices} - {None}:
            failed = [index for index, group in enumerate(groups) if any(choice.error == cause for choice in group)]
            logger.error('Prompts %s ended with finish_reason "error": %s', failed, cause)
        return [self._output(prompt, group) for prompt, group in zip(prompts, groups)]

    def _run(self, choices: list[Choice]) -> Generator[tuple[Choice, str], None, None]:
        engine, live = self.engine, {choice.request.id: choice for choice in choices}
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("this LLM is already generating; pass all the prompts to one call")
        try:
            for choice in choices:
                engine.add(choice.request)
            while live:
                for update in engine.step():
                    choice = live[update.id]
                    text = choice.absorb(update)
                    if choice.finish_reason:
                        engine.abort(update.id)
                        del live[update.id]
                    yield choice, text
        except GeneratorExit:
            for request_id in live:
                engine.abort(request_id)
            raise
        except BaseException:  # Ctrl-C can land anywhere within a step.
            engine.reset()
            raise
        finally:
            self._busy.release()

    def _output(self, prompt: Prompt, choices: list[Choice]) -> RequestOutput:
        first, outputs = choices[0], []
        for index, choice in enumerate(choices):
            scored = choice.params.logprobs is not None
            output = CompletionOutput(
                index=index,
                text=choice.text,
                token_ids=choice.token_ids,
                cumulative_logprob=sum(entry.logprob for entry in choice.logprobs) if scored else None,
                logprobs=[self._by_token(entry) for entry in choice.logprobs] if scored else None,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
            )
            outputs.append(output)
        prompt_scored = first.params.prompt_logprobs is not None
        return RequestOutput(
            request_id=str(first.request.id),
            prompt=prompt.text,
            prompt_token_ids=list(prompt.token_ids),
            prompt_logprobs=[None, *map(self._by_token, first.prompt_logprobs)] if prompt_scored else None,
            outputs=outputs,
            finished=True,
            num_cached_tokens=first.num_cached_tokens,
        )
