"""An engine that its caller steps, with vLLM's `LLMEngine`'s names."""

from collections.abc import Iterable
from typing import Any, Self

from headrace.config import EngineConfig
from headrace.engine.arg_utils import EngineArgs
from headrace.engine.training import TrainingControls
from headrace.errors import UserError
from headrace.frontend.local_engine import check_not_forked, is_forked, refuse_if_set, start_engine, with_tokenization
from headrace.frontend.output_builder import OutputBuilder, token_decoder
from headrace.frontend.output_processor import Choice
from headrace.frontend.outputs import RequestOutput
from headrace.inputs import PromptType
from headrace.sampling_params import SamplingParams


class LLMEngine:
    """Requests join between steps. One thread at a time may use it."""

    def __init__(self, config: EngineConfig) -> None:
        self.engine, self._input_processor = start_engine(config)
        self.controls = TrainingControls(self.engine)
        self.requests: dict[str, OutputBuilder] = {}  # the unfinished ones
        self._live: dict[int, tuple[Choice, OutputBuilder]] = {}
        self._decode_token = token_decoder(self.engine.checkpoint.tokenizer)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: Any = None) -> Self:
        return cls(engine_args.create_engine_config())

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        trace_headers: Any = None,
        priority: int = 0,
    ) -> str:
        """Check a request and queue it. `arrival_time` and `trace_headers` have no effect."""
        check_not_forked()
        refuse_if_set(lora_request=lora_request)
        if not isinstance(request_id, str):
            raise UserError(f"request_id must be a string, not {type(request_id).__name__}")
        if request_id in self.requests:
            raise UserError(f"an unfinished request already has the id {request_id!r}")
        if not isinstance(params, SamplingParams):
            raise UserError("sampling_params must be a headrace.SamplingParams")
        params = with_tokenization(params, tokenization_kwargs)
        tokenized = self._input_processor.read_prompt(prompt, params.truncates)
        tokenized.priority = priority
        choices = self._input_processor.open(tokenized, self._input_processor.check_params(params))
        self.controls.prepare()
        builder = self.requests[request_id] = OutputBuilder(request_id, tokenized, choices, self._decode_token)
        for choice in choices:
            self._live[choice.request.id] = choice, builder
            self.engine.add(choice.request)
        return request_id

    def step(self) -> list[RequestOutput]:
        """Run one step, and return an output for each request that has news."""
        return [output for builder in self.advance() if (output := builder.next())]

    def advance(self) -> list[OutputBuilder]:
        """Run one step, and return the requests that it has advanced."""
        check_not_forked()
        advanced = {}
        for update in self.engine.step():
            choice, builder = self._live[update.id]
            choice.process_update(update)
            advanced[builder.request_id] = builder
            if choice.finish_reason:
                self.engine.abort(update.id)  # It knows nothing of stop strings.
                del self._live[update.id]
        for request_id, builder in advanced.items():
            if builder.is_finished:
                del self.requests[request_id]
        return list(advanced.values())

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Stop these requests. An unknown or finished id is ignored."""
        for request_id in [request_ids] if isinstance(request_ids, str) else list(request_ids):
            if builder := self.requests.pop(request_id, None):
                builder.abort()
                for choice in builder.choices:
                    self.engine.abort(choice.request.id)
                    self._live.pop(choice.request.id, None)

    def has_unfinished_requests(self) -> bool:
        return bool(self.requests)

    def get_num_unfinished_requests(self) -> int:
        return len(self.requests)

    def get_tokenizer(self) -> Any:
        return self._input_processor.tokenizer.for_transformers

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empty the prefix cache. While requests are unfinished this does nothing, and returns False."""
        if self.requests:
            return False
        self.controls.reset_prefix_cache(reset_connector)
        return True

    def shutdown(self) -> None:
        """Free the weights and the cache."""
        if not is_forked():
            self.engine.close()
