"""Streams concurrent requests from an engine in the caller's process, with vLLM's `AsyncLLM`'s names."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from headrace.config import EngineConfig
from headrace.engine.arg_utils import EngineArgs
from headrace.errors import UserError
from headrace.frontend.local_engine import check_not_forked
from headrace.frontend.output_builder import OutputBuilder
from headrace.frontend.outputs import RequestOutput
from headrace.inputs import PromptType
from headrace.llm_engine import LLMEngine
from headrace.sampling_params import RequestOutputKind, SamplingParams

_SHUT_DOWN = "this AsyncLLM has been shut down"


@dataclass(eq=False)
class _Stream:
    """One request's outputs, between the engine and their reader."""

    request_id: str
    builder: OutputBuilder | None = None  # once the engine has the request
    outputs: deque[RequestOutput | Exception] = field(default_factory=deque)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    def put(self, output: RequestOutput | Exception) -> None:
        is_cumulative = self.builder and self.builder.kind is RequestOutputKind.CUMULATIVE
        if is_cumulative and self.outputs and isinstance(self.outputs[-1], RequestOutput):
            self.outputs.pop()  # A slow reader needs only the latest.
        self.outputs.append(output)
        self.has_news.set()

    async def get(self) -> RequestOutput:
        while not self.outputs:
            self.has_news.clear()
            await self.has_news.wait()
        output = self.outputs.popleft()
        if isinstance(output, Exception):
            raise output
        return output


_News = list[tuple[_Stream, RequestOutput | Exception]]


class AsyncLLM:
    """The engine runs on a thread of its own, one step at a time. Only that thread touches it."""

    def __init__(self, config: EngineConfig) -> None:
        self._engine = LLMEngine(config)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._failure: Exception | None = None
        self._is_shut_down = False
        # The event loop's
        self._streams: dict[str, _Stream] = {}  # the unfinished requests
        self._stepping: asyncio.Task[None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        # From the loop to the engine's thread
        self._commands: deque[Callable[[], _News]] = deque()
        # The engine's thread's
        self._running: dict[str, _Stream] = {}

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: Any = None
    ) -> Self:
        return cls(engine_args.create_engine_config())

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        tokenization_kwargs: dict[str, Any] | None = None,
        lora_request: None = None,
        trace_headers: Any = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield a request's outputs as `sampling_params.output_kind` says. Closing or cancelling this aborts it."""
        add = partial(
            self._engine.add_request,
            request_id,
            prompt,
            sampling_params,
            lora_request=lora_request,
            tokenization_kwargs=tokenization_kwargs,
            priority=priority,
        )
        stream = await self._open(request_id, add)
        try:
            while not (output := await stream.get()).finished:
                yield output
        finally:
            self._abort(stream)
        yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End these requests. The last output of each has the finish_reason "abort". Unknown ids are ignored."""
        for each in [request_id] if isinstance(request_id, str) else list(request_id):
            if stream := self._streams.get(each):
                self._abort(stream)

    async def update_weights(self, weights: Any) -> None:
        """As `LLM.update_weights`. Running requests finish first, and new ones wait."""
        await self._control(self._engine.controls.update_weights, weights)

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empty the prefix cache, once the running requests have finished."""
        await self._control(self._engine.controls.reset_prefix_cache, reset_connector)
        return True

    async def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        """As `LLM.sleep`. Running requests are aborted, or with `mode="wait"` finished. New ones wait for `wake_up`."""
        if mode not in ("abort", "wait"):
            raise UserError(f'mode must be "abort" or "wait", not {mode!r}')
        await self._control(self._engine.controls.sleep, level, aborts=mode == "abort")

    async def wake_up(self, tags: list[str] | None = None) -> bool:
        """As `LLM.wake_up`."""
        await self._control(self._engine.controls.wake_up, tags)
        return not await self.is_sleeping()

    async def is_sleeping(self) -> bool:
        return self._engine.controls.is_sleeping

    async def check_health(self) -> None:
        """Raise the cause, if the engine has failed or been shut down."""
        check_not_forked()
        if self._failure:
            raise RuntimeError(f"the engine has stopped: {self._failure}") from self._failure

    def get_tokenizer(self) -> Any:
        return self._engine.get_tokenizer()

    def shutdown(self) -> None:
        """Fail the unfinished requests, and free the weights and the cache."""
        if self._is_shut_down:
            return
        self._is_shut_down = True
        error = RuntimeError(_SHUT_DOWN)
        self._failure = self._failure or error
        self._thread.shutdown()
        self._engine.shutdown()
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._fail, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    # On the event loop

    def _join_loop(self) -> None:
        """A script may call `asyncio.run` again and again, and asyncio's locks serve only one loop."""
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop and self._loop.is_running():
            raise RuntimeError("an AsyncLLM serves one event loop at a time")
        self._loop = loop
        self._stepping = None
        self._entry = asyncio.Lock()  # A control holds it, which keeps new requests out.
        self._controlled = asyncio.Event()
        for stream in list(self._streams.values()):
            self._abort(stream)

    async def _open(self, request_id: str, add: Callable[[], object]) -> _Stream:
        self._join_loop()
        while True:
            async with self._entry:
                await self.check_health()
                if not self._engine.controls.is_sleeping:
                    break
                self._controlled.clear()
            await self._controlled.wait()
        if request_id in self._streams:
            raise UserError(f"an unfinished request already has the id {request_id!r}")
        stream = self._streams[request_id] = _Stream(request_id)
        self._send(partial(self._add_to_engine, stream, add))
        return stream

    def _abort(self, stream: _Stream) -> None:
        if self._streams.get(stream.request_id) is stream:
            del self._streams[stream.request_id]
            self._send(partial(self._abort_in_engine, stream))

    def _send(self, command: Callable[[], _News]) -> None:
        self._commands.append(command)
        self._keep_stepping()

    def _keep_stepping(self) -> asyncio.Task[None]:
        """The task that steps the engine. It ends when no request is left."""
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())
        return self._stepping

    async def _step_while_busy(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while (self._commands or self._running) and not self._failure:
                for stream, output in await loop.run_in_executor(self._thread, self._step):
                    has_ended = isinstance(output, Exception) or output.finished
                    if has_ended and self._streams.get(stream.request_id) is stream:
                        del self._streams[stream.request_id]
                    stream.put(output)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        for stream in {*self._streams.values(), *self._running.values()}:
            stream.put(error)
        self._streams.clear()
        self._controlled.set()

    async def _control(self, method: Callable[..., None], *arguments: Any, aborts: bool = False) -> None:
        """Call this on the engine's thread, while no request runs. Once begun it goes on, even if cancelled."""
        self._join_loop()
        await self._entry.acquire()
        await asyncio.shield(self._run_control(partial(method, *arguments), aborts))

    async def _run_control(self, control: Callable[[], None], aborts: bool) -> None:
        try:
            if aborts:
                await self.abort(self._streams)
            await self._keep_stepping()
            await self.check_health()
            await asyncio.get_running_loop().run_in_executor(self._thread, control)
        finally:
            self._entry.release()
            self._controlled.set()

    # On the engine's thread

    def _step(self) -> _News:
        news: _News = []
        for _ in range(len(self._commands)):
            news += self._commands.popleft()()
        if self._running:
            for builder in self._engine.advance():
                news += self._news_of(self._running[builder.request_id], builder)
        return news

    def _news_of(self, stream: _Stream, builder: OutputBuilder) -> _News:
        if failed := next((choice for choice in builder.choices if choice.error), None):
            self._engine.abort_request(stream.request_id)
            del self._running[stream.request_id]
            return [(stream, failed.exception())]
        if builder.is_finished:
            del self._running[stream.request_id]
        output = builder.next()
        return [(stream, output)] if output else []

    def _add_to_engine(self, stream: _Stream, add: Callable[[], object]) -> _News:
        try:
            add()
        except Exception as error:
            if stream.request_id in self._engine.requests:
                raise  # The engine itself has failed.
            return [(stream, error)]
        stream.builder = self._engine.requests[stream.request_id]
        self._running[stream.request_id] = stream
        return []

    def _abort_in_engine(self, stream: _Stream) -> _News:
        if self._running.get(stream.request_id) is not stream or not stream.builder:
            return []
        self._engine.abort_request(stream.request_id)
        return self._news_of(stream, stream.builder)
