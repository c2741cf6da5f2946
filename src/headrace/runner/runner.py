"""Turns a plan into work on the device: forward, then sampling, each a graph replay where one fits."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from headrace import ops
from headrace.checkpoint import Checkpoint
from headrace.messages import Masks, Plan, StepResult
from headrace.models import load_model
from headrace.runner import device as devices
from headrace.runner.buckets import Buckets
from headrace.runner.cache import allocate_cache
from headrace.runner.logprobs import ROWS_AT_ONCE, LogprobBatch
from headrace.runner.rehearsal import heaviest_plans

_CPU_CACHE_BYTES = 2**30
_GPU_MARGIN_BYTES = 2**29  # for fragmentation, and the driver's copies of kernels and graphs


class Runner:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.options = options = checkpoint.options
        config, self.device = checkpoint.config, devices.pick_device(options.device)
        self.dtype = devices.pick_dtype(options.dtype, config.dtype, self.device)
        self.use_kernels = options.kernels == "auto" and devices.runs_kernels(self.device)
        self.max_len = options.max_model_len or checkpoint.context_length
        if self.max_len > checkpoint.context_length:
            raise ValueError(f"max_model_len is {self.max_len}, and the model's context is {checkpoint.context_length}")
        self.max_tokens = options.max_num_batched_tokens or (1024 if self.device.type == "cpu" else 8192)
        self.max_seqs = min(options.max_num_seqs, self.max_tokens)
        self._num_real_tokens = checkpoint.num_real_tokens
        self._buckets = Buckets(self.max_seqs, self.max_tokens)
        self._graphs: dict[Hashable, Callable[[], object]] = {}
        with self._on_device():
            self.model = load_model(checkpoint, self.dtype, self.device, self.max_len)
            self.rows = ops.Rows(self.max_seqs, self.max_len, options.block_size, config.vocab_size, self.device)
            # Graphs read and write these, so their addresses never change.
            empty = partial(torch.empty, device=self.device)
            self._batch = torch.zeros(1 + 4 * self.max_seqs, dtype=torch.int32, device=self.device)
            self._last_hidden = empty(self.max_seqs, config.hidden_size, dtype=self.dtype)
            self._logits = empty(self.max_seqs, config.vocab_size, dtype=self.dtype)
            self._sampled = empty(self.max_seqs, dtype=torch.int32)
            self._allocate_cache(1)

    def start(self) -> int:
        """Compile, size the cache and capture the graphs. Returns the number of pages."""
        on_gpu = self.device.type == "cuda"
        with self._on_device():
            if on_gpu and self.use_kernels:
                self.compile()
            num_pages = self.options.num_gpu_blocks_override or (self._gpu_pages() if on_gpu else self._cpu_pages())
            self._allocate_cache(num_pages)
            if on_gpu and self.use_kernels and not self.options.enforce_eager:
                self.capture(devices.capture_graphs)
        return num_pages

    def compile(self) -> None:
        """Compile, side by side, every kernel that a step can launch."""
        from headrace.ops.kernels.launch import compile_only

        with self._on_device(), compile_only():
            for run in self._graph_work().values():
                run()
            for plan in self._heaviest_plans(self.max_tokens):
                self._forward(_shape_of(plan), plan)

    def capture(self, capture_graphs: Callable[[dict], dict]) -> None:
        with self._on_device():
            ops.pack_batch(Plan(), self._batch)  # With no requests, a step writes to no row and no page.
            self._graphs = capture_graphs(self._graph_work())

    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        """Queue a step without waiting for the device. The function returned waits for its result."""
        return self.launch_forward(plan)(None)

    def launch_forward(self, plan: Plan) -> Callable[[Masks | None], Callable[[], StepResult]]:
        """Queue a step's first half. The function returned queues its sampling, and must run before the next step."""
        with self._on_device():
            for join in plan.joins:
                self.rows.join(join)
            ops.pack_batch(plan, self._batch)
            shape, of_prompts = _shape_of(plan), LogprobBatch(self._num_real_tokens)
            if self._graphs and not plan.scorings and (bucket := self._buckets.fit(shape)):
                self._graphs[bucket]()
            else:
                self._score_prompts(plan, self._forward(shape, plan), of_prompts)
        return partial(self._launch_sampling, plan, of_prompts)

    def _launch_sampling(self, plan: Plan, of_prompts: LogprobBatch, masks: Masks | None) -> Callable[[], StepResult]:
        with self._on_device():
            requests, of_outputs = len(plan.rows), LogprobBatch(self._num_real_tokens)
            if masks:
                self.rows.set_masks(masks)
            if self._graphs:
                self._graphs[self._buckets.fit_requests(requests), plan.all_argmax]()
            else:
                self._sample(requests, plan.all_argmax)
            self._score_outputs(plan, of_outputs)
            wait = devices.download([self._sampled[:requests], *of_outputs.tensors, *of_prompts.tensors], self.device)

        def result() -> StepResult:
            downloaded = iter(wait())
            result = StepResult(next(downloaded), dict(of_outputs.read(downloaded)))
            for entry, logprobs in of_prompts.read(downloaded):
                result.prompt_logprobs.setdefault(entry, []).append(logprobs)
            return result

        return result

    def close(self) -> None:
        device = self.device
        vars(self).clear()
        gc.collect()
        with devices.selected(device):
            devices.release_memory()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.inference_mode(), ops.using_kernels(self.use_kernels), devices.selected(self.device):
            yield

    def _forward(self, shape: ops.StepShape, plan: Plan) -> Tensor:
        step = ops.build_step(self.rows, self._batch, shape, plan)
        hidden, last_tokens = self.model(step), step.last_tokens[: self.max_seqs]
        ops.take_rows(hidden, last_tokens, out=self._last_hidden[: len(last_tokens)])
        return hidden

    def _sample(self, requests: int, all_argmax: bool) -> None:
        logits = self.model.logits(self._last_hidden[:requests], out=self._logits[:requests])
        ops.sample(logits[:, : self._num_real_tokens], self.rows, self._batch, all_argmax, self._sampled)

    def _score_outputs(self, plan: Plan, batch: LogprobBatch) -> None:
        wanted = list(plan.logprobs.items())
        for first in range(0, len(wanted), ROWS_AT_ONCE):
            owners = wanted[first : first + ROWS_AT_ONCE]
            entries = self.rows.upload([entry for entry, _ in owners], torch.int64)
            batch.add(self._logits.index_select(0, entries), self._sampled.index_select(0, entries), owners)

    def _score_prompts(self, plan: Plan, hidden: Tensor, batch: LogprobBatch) -> None:
        offsets = [0, *accumulate(plan.counts)] if plan.scorings else []
        for scoring in plan.scorings:
            entry = scoring.index
            shift = offsets[entry] - plan.starts[entry] - 1  # Position p is predicted by the token before it.
            for first in range(scoring.first, scoring.end, ROWS_AT_ONCE):
                end = min(first + ROWS_AT_ONCE, scoring.end)
                logits = self.model.logits(hidden[first + shift : end + shift])
                batch.add(
                    logits,
                    self.rows.tokens[plan.rows[entry], first:end],
                    [(entry, scoring.top)] * (end - first),
                )

    def _graph_work(self) -> dict[Hashable, Callable[[], object]]:
        work: dict[Hashable, Callable[[], object]] = {}
        for shape in self._buckets.shapes():
            work[shape] = partial(self._forward, shape, Plan())
        for requests in reversed(self._buckets.requests):
            for all_argmax in (False, True):
                work[requests, all_argmax] = partial(self._sample, requests, all_argmax)
        return work

    def _heaviest_plans(self, tokens: int) -> list[Plan]:
        return heaviest_plans(tokens, self.max_seqs, self.max_len, self.options.block_size)

    def _allocate_cache(self, num_pages: int) -> None:
        self.cache = allocate_cache(
            self.model.cache_fields, num_pages, self.options.block_size, self.dtype, self.device
        )

    def _cpu_pages(self) -> int:
        """A gibibyte, or more if one full context needs it, but at most a quarter of the machine."""
        page_bytes = self.cache[0].nbytes
        wanted = max(_CPU_CACHE_BYTES // page_bytes, self.rows.max_pages)
        return max(min(wanted, devices.host_bytes() // 4 // page_bytes, 2**20), 1)

    def _gpu_pages(self) -> int:
        """What is left after the heaviest eager step, and the heaviest step that graphs keep memory for."""

        def peak(tokens: int) -> int:
            return devices.peak_bytes(lambda: [self.launch(plan)() for plan in self._heaviest_plans(tokens)])

        working = peak(self.max_tokens) + peak(self._buckets.shapes()[0].tokens) + _GPU_MARGIN_BYTES
        spare = devices.spare_gpu_bytes(self.options.gpu_memory_utilization)
        if spare - working < self.cache[0].nbytes:
            raise ValueError(
                f"no GPU memory is left for the cache: {spare / 2**30:.1f} GiB are spare after the weights, and a "
                f"step needs {working / 2**30:.1f}; raise gpu_memory_utilization or lower max_num_batched_tokens"
            )
        return min((spare - working) // self.cache[0].nbytes, (2**31 - 1) // self.options.block_size)


def _shape_of(plan: Plan) -> ops.StepShape:
    return ops.StepShape(plan.num_tokens, plan.num_decodes, len(plan.rows) - plan.num_decodes)
