"""One rank's device: it loads, sizes and warms up, then runs each plan as a forward pass and a sampling."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from headrace import device as devices
from headrace import ops
from headrace.backends import create_backend
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.kv_cache.memory import allocate_cache
from headrace.messages import BatchSize, Capacity, Masks, Plan, StepResult
from headrace.models import load_model
from headrace.parallel import Mesh
from headrace.runner.buckets import Buckets
from headrace.runner.drafters import make_drafter
from headrace.runner.forward import Forward
from headrace.runner.profile import heaviest_plans
from headrace.runner.sampler import Sampler

_CPU_CACHE_BYTES = 2**30
_GPU_MARGIN_BYTES = 2**29  # for fragmentation, and the driver's copies of kernels and graphs


class PendingStep:
    def __init__(self, launch_sampling: Callable[[Masks | None], Callable[[], StepResult]]) -> None:
        self._launch_sampling = launch_sampling

    def sample(self, masks: Masks | None = None) -> None:
        self._wait = self._launch_sampling(masks)

    def result(self) -> StepResult:
        return self._wait()


class Runner:
    def __init__(self, checkpoint: Checkpoint, mesh: Mesh | None = None, place: devices.Place | None = None) -> None:
        self.options = options = checkpoint.options
        self.mesh, self._place = mesh or Mesh(), place or devices.place_rank(options.device, 0, 1)
        config, self.device = checkpoint.config, self._place.device
        self.dtype = devices.pick_dtype(options.dtype, config.dtype, self.device)
        self.backend = create_backend(self._place, self.dtype, options.kernels)
        self.use_kernels = self.backend.name == "Triton kernels"
        self.max_len = options.max_model_len or checkpoint.context_length
        if self.max_len > checkpoint.context_length:
            raise UserError(f"max_model_len is {self.max_len}, and the model's context is {checkpoint.context_length}")
        self.max_tokens = options.max_num_batched_tokens or (1024 if self.device.type == "cpu" else 8192)
        self.max_seqs = min(options.max_num_seqs, self.max_tokens)
        self._buckets = buckets = Buckets(self.max_seqs, self.max_tokens, options.speculative_config)
        with self._on_device():
            self.model = load_model(checkpoint, self.backend, self.max_len, self.mesh)
            self.rows = ops.RequestTable(
                buckets.most_entries, self.max_len, options.block_size, config.vocab_size, self.device
            )
            last_hidden = torch.empty(buckets.most_entries, config.hidden_size, dtype=self.dtype, device=self.device)
            drafter = make_drafter(options.speculative_config, self.rows, self.model, self.mesh)
            self._forward = Forward(self.model, self.rows, self.mesh, buckets, last_hidden, drafter)
            self._sampler = Sampler(self.model, self.rows, self._forward, buckets, checkpoint.num_real_tokens)
            self._allocate_cache(1)

    def start(self) -> Capacity:
        """Compile, size the cache and capture the graphs."""
        on_gpu = self.device.type == "cuda"
        with self._on_device():
            if on_gpu and self.use_kernels:
                self.compile()
            pages = self.options.num_gpu_blocks_override or (self._gpu_pages() if on_gpu else self._cpu_pages())
            pages = int(self.mesh.world.all_gather(torch.tensor([pages], device=self.device)).min())
            self._allocate_cache(pages)
            # Ranks that share a GPU talk through the host, which a graph cannot capture.
            if on_gpu and self.use_kernels and not self.options.enforce_eager and self._place.sharers == 1:
                self.capture(devices.capture_graphs)
        how = self.backend.name
        description = f"{str(self.dtype).removeprefix('torch.')} on {self.device} with {how}"
        page_format = f"{self.dtype} {self.cache.dtype} {self.cache[0, 0].nbytes}"
        return Capacity(
            pages,
            self.max_seqs,
            self.max_tokens,
            self.max_len,
            not on_gpu,
            2 if on_gpu else 1,
            description,
            page_format,
        )

    def compile(self) -> None:
        """Compile, side by side, every kernel that a step can launch."""
        from headrace.backends.triton.launch import compile_only

        with self._on_device(), compile_only():
            for run in (self._forward.graph_work() | self._sampler.graph_work()).values():
                run()
            for plan in self._heaviest_plans(self.max_tokens):
                self._forward(plan, ())
            if self._forward.drafter:
                ops.rebase_entries(self.rows, self._forward.batch)

    def capture(self, capture_graphs: Callable[[dict], dict]) -> None:
        with self._on_device():
            ops.pack_batch(Plan(), self._forward.batch)  # With no requests, a step writes to no row and no page.
            work = self._forward.graph_work() | self._sampler.graph_work()
            self._forward.graphs = self._sampler.graphs = capture_graphs(work)

    def execute(self, plan: Plan, peers: Sequence[BatchSize] = ()) -> "PendingStep":
        """Queue a step's forward pass. Its `sample` must be called before the next step."""
        return PendingStep(self.launch_forward(plan, peers))

    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        """Queue a step without waiting for the device. The function returned waits for its result."""
        return self.launch_forward(plan)(None)

    def launch_forward(
        self, plan: Plan, peers: Sequence[BatchSize] = ()
    ) -> Callable[[Masks | None], Callable[[], StepResult]]:
        """Queue a step's first half. The function returned queues its sampling, and must run before the next step."""
        with self._on_device():
            of_prompts = self._sampler.score_prompts(plan, self._forward(plan, peers))
        return self._on_device()(partial(self._sampler, plan, of_prompts))

    def close(self) -> None:
        device = self.device
        vars(self).clear()
        gc.collect()
        with devices.selected(device):
            devices.release_memory()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with self.backend.activate():
            yield

    def _heaviest_plans(self, tokens: int) -> list[Plan]:
        return heaviest_plans(tokens, self.max_seqs, self.max_len, self.options.block_size)

    def _allocate_cache(self, pages: int) -> None:
        self.cache = allocate_cache(self.model.cache_fields, pages, self.options.block_size, self.dtype, self.device)

    def _cpu_pages(self) -> int:
        """A gibibyte, or more if one full context needs it, but at most a quarter of the machine."""
        page_bytes = self.cache[0].nbytes
        wanted = max(_CPU_CACHE_BYTES // page_bytes, -(-self.rows.max_pages // self.mesh.context.size))
        return max(min(wanted, devices.host_bytes() // (4 * self._place.sharers) // page_bytes, 2**20), 1)

    def _gpu_pages(self) -> int:
        """What is left after the heaviest eager step, and the heaviest step that graphs keep memory for."""

        def peak(tokens: int) -> int:
            return devices.peak_bytes(lambda: [self.launch(plan)() for plan in self._heaviest_plans(tokens)])

        # A rehearsal's tokens are all alike, so under expert parallelism they crowd onto the same ranks.
        peaks = peak(self.max_tokens) + peak(self._buckets.shapes()[0].tokens) * self.mesh.column.size
        working = int(self.mesh.world.all_gather(torch.tensor([peaks], device=self.device)).max()) + _GPU_MARGIN_BYTES
        spare = devices.spare_gpu_bytes(self.options.gpu_memory_utilization / self._place.sharers)
        page_bytes, ranks = self.cache[0].nbytes, self.mesh.context.size
        if ranks > 1:  # A step's prompts may borrow every rank's pages of one layer, and its indexer.
            page_bytes += 2 * (ranks + 1) * max(field.pages[0].nbytes for field in self.model.cache_fields)
        if spare - working < page_bytes:
            raise UserError(
                f"no GPU memory is left for the cache: {spare / 2**30:.1f} GiB are spare after the weights, and a "
                f"step needs {working / 2**30:.1f}; raise gpu_memory_utilization or lower max_num_batched_tokens"
            )
        return min((spare - working) // page_bytes, (2**31 - 1) // (self.options.block_size * ranks))
