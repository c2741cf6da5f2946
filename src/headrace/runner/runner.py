"""One rank's device: it loads a model, and then runs each plan as a forward pass and a sampling."""

import gc
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from headrace import ops, parallel
from headrace.backends import Backend, Graphs, Place, Work, create_backend, place_rank, platform_of
from headrace.backends.fitness import check_fitness, refusing_what_does_not_fit
from headrace.backends.platform import Download
from headrace.cache_groups import Group
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.kv_cache.layout import CacheLayout, Workload
from headrace.kv_cache.memory import KVCache
from headrace.messages import BatchSize, Capacity, Masks, Plan
from headrace.models import load_weights
from headrace.parallel_config import group_heads_of
from headrace.runner.cache_allocation import make_cache_and_graphs
from headrace.runner.graphs import NO_GRAPHS, Buckets, ForwardKey, GraphKey, SamplingKey, covering
from headrace.runner.group_tables import GroupTables
from headrace.runner.logprobs import PendingLogprobs, Scorer
from headrace.runner.pending_step import PendingStep
from headrace.runner.profile import heaviest_plans
from headrace.runner.request_table import add_request, new_batch, pack_batch, set_masks
from headrace.runner.self_check import SelfCheck
from headrace.runner.speculation import DraftLimits, create_speculator, draft_limits
from headrace.runner.tile_tables import load_choices
from headrace.runner.tuning import tune


class Runner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        mesh: parallel.Mesh | None = None,
        place: Place | None = None,
        *,
        backend: Backend | None = None,
    ) -> None:
        """Load the model. `start` makes it ready for steps."""
        options = checkpoint.options
        place = place or place_rank(options.device)
        self.checkpoint = checkpoint
        self.options = options
        self.mesh = mesh or parallel.Mesh()
        self.device = place.device
        self.dtype = platform_of(place).pick_dtype(options.dtype, checkpoint.config.dtype)
        self.max_len = checkpoint.max_len
        if self.max_len > checkpoint.context_length:
            raise UserError(f"max_model_len is {self.max_len}, and the model's context is {checkpoint.context_length}")
        check_place(checkpoint, place)
        self.backend = backend or create_backend(place, self.dtype, options.kernels)
        self.max_tokens = options.max_num_batched_tokens or self.backend.platform.default_max_tokens
        self.max_seqs = min(options.max_num_seqs, self.max_tokens)
        self.graphs: Graphs = {}
        try:
            with self.backend.activate(), refusing_what_does_not_fit():
                self.weights = load_weights(checkpoint, self.backend, max_len=self.max_len, mesh=self.mesh)
                self.model = self.weights.decoder
                if options.enable_sleep_mode:
                    self._prepare_for_sleep()
                self._prepare_for_steps(checkpoint)
        except BaseException:
            self.backend.close()
            raise

    @property
    def caches(self) -> dict[Group, Tensor]:
        """The memory of each cache group."""
        return self.kv_cache.tensors

    @property
    def cache(self) -> Tensor:
        """The memory of the leading group, whose pages measure the cache's size."""
        return self.caches[self.kv_cache.layout.leading]

    # A step

    def execute(self, plan: Plan, peers: Sequence[BatchSize] = ()) -> PendingStep:
        """Queue a step's forward pass, without waiting for the device.

        Replicas that exchange tokens for their experts pass each other's batch sizes as `peers`.
        """
        with self.backend.activate():
            for request in plan.new_requests:
                add_request(self.rows, request)
            self._speculator.prepare(plan)
            self._group_tables.upload(plan)
            if self.mesh.context.size == 1:
                hidden = self._forward(plan, peers)
            else:
                hidden = self._forward_in_two_passes(plan, peers)
            return PendingStep(self, plan, self._scorer.score_prompts(plan, hidden))

    def sample(self, plan: Plan, masks: Masks | None) -> tuple[Download, list[PendingLogprobs]]:
        """Queue the rest of the step that `execute` began, and start its tokens and logprobs toward the host."""
        with self.backend.activate():
            if masks:
                set_masks(self.rows, masks)
            if plan.rows:
                if replay := self.graphs.get(self.buckets.fit_sampling(plan)):
                    replay()
                else:
                    self._run_sampler(SamplingKey(len(plan.rows), plan.all_argmax, plan.drafting))
            logprobs = self._scorer.score_outputs(plan, self._logits, self._sampled)
            return self.backend.platform.download([self._sampled[: len(plan.rows)]]), logprobs

    def _forward(self, plan: Plan, peers: Sequence[BatchSize]) -> Tensor | None:
        """Replay a graph, or else run eagerly and return every token's hidden state."""
        self._speculator.upload_batch(plan)
        size = covering(plan.batch_size, peers)
        if replay := self.graphs.get(self.buckets.fit_forward(size, plan.drafting)):
            replay()
            return None
        peer_tokens = 0 if size.prefills else size.tokens
        if size.drafting and not plan.drafting:
            self._speculator.serve_peers(peer_tokens)
        if not plan.rows:
            self.model.serve_peers(peer_tokens)
            return None
        prefills = len(plan.rows) - plan.num_decodes
        shape = ops.StepShape(tokens=plan.num_tokens, decodes=plan.num_decodes, prefills=prefills)
        return self._run_batch(shape, plan, peer_tokens)

    def _run_padded(self, key: ForwardKey) -> None:
        """What a forward graph holds."""
        if key.peers_draft:
            self._speculator.serve_peers(key.shape.tokens)
        self._run_batch(key.shape, Plan(drafting=key.drafting), key.shape.tokens)

    def _run_batch(self, shape: ops.StepShape, plan: Plan, peer_tokens: int) -> Tensor:
        """From the batch buffer to each entry's last hidden state."""
        step = ops.build_step(self.rows, self._batch, shape, plan)
        step.peer_tokens = peer_tokens
        step.has_drafts = plan.drafting
        self._group_tables.attach(step, self._batch, plan)
        self._speculator.add_drafts(step)
        return self._run_model(self._contexts.localize(step), self._last_hidden)

    def _run_model(self, step: ops.Step, last_hidden: Tensor) -> Tensor:
        hidden = self.model(step)
        last_tokens = step.last_tokens[: len(last_hidden)]
        ops.take_rows(hidden, last_tokens, out=last_hidden[: len(last_tokens)])
        self._speculator.after_forward(step, hidden)
        return hidden

    def _run_sampler(self, key: SamplingKey) -> None:
        """What a sampling graph holds: from each entry's last hidden state to its next token."""
        hidden = self._last_hidden[: key.entries]
        logits = self.model.logits(hidden, out=self._logits[: key.entries])
        drafts = self._speculator.drafted_tokens(key.entries, key.drafting)
        ops.sample(logits[:, : self._num_real_tokens], self.rows, self._batch, key.all_argmax, self._sampled, drafts)
        self._speculator.after_sampling(self._sampled[: key.entries], hidden, key.drafting)

    def _forward_in_two_passes(self, plan: Plan, peers: Sequence[BatchSize]) -> Tensor | None:
        """Under context parallelism decodes and prefills communicate differently, so each kind gets a pass."""
        self._contexts.prepare(plan)
        decodes = plan.part(slice(plan.num_decodes))
        prefills = plan.part(slice(plan.num_decodes, None))
        hidden = []
        if decodes.rows or any(peer.decodes for peer in peers):
            sizes = [replace(size, tokens=size.decodes, prefills=0) for size in peers]
            hidden.append(self._forward(decodes, sizes))
        if prefills.rows:
            self._speculator.upload_batch(prefills)
            step = self._contexts.split_prefills(prefills)
            hidden.append(self._run_model(step, self._last_hidden[plan.num_decodes :]))
            self._speculator.upload_batch(plan)  # for the sampling
        elif any(peer.prefills for peer in peers):
            self.model.serve_peers(0)
        if not plan.scorings:
            return None
        return torch.cat([part for part in hidden if part is not None])

    # Starting and stopping

    def start(self) -> Capacity:
        """Compile and check the kernels, size the cache and capture the graphs."""
        platform = self.backend.platform
        self.backend.tile_choices = load_choices(self)
        self_check = SelfCheck(self)
        with refusing_what_does_not_fit(is_loaded=True):
            self_check.prepare_kernels()
            if self.options.tune:
                tune(self)
            make_cache_and_graphs(self)
            self_check.check_graphs()
        return Capacity(
            num_pages=self.kv_cache.layout.num_full_pages(self.kv_cache.sizes),
            group_sizes=self.kv_cache.sizes,
            groups=self.kv_cache.bounded_groups,
            max_seqs=self.max_seqs,
            max_tokens=self.max_tokens,
            max_len=self.max_len,
            on_cpu=platform.is_cpu,
            steps_in_flight=platform.steps_in_flight,
            description=f"{str(self.dtype).removeprefix('torch.')} on {self.device} with {self.backend.name}",
            page_format=self.kv_cache.page_format,
        )

    def warm_up(self) -> None:
        """Have the back end get ready every kernel that a step can launch."""
        with self.backend.activate():
            self.backend.warm_up(self._dry_run)

    def capture(self, capture_graphs: Callable[[Mapping[Hashable, Work]], Graphs]) -> None:
        """Make a graph for every bucket with this function, which is normally the back end's `capture`."""
        with self.backend.activate():
            self.graphs = capture_graphs(self.graph_work(self.buckets.keys()))

    def graph_work(self, keys: Iterable[GraphKey]) -> dict[Hashable, Work]:
        """What each of these graphs holds. The batch is emptied, so that running them writes to no row and no page."""
        pack_batch(Plan(), self._batch)
        work: dict[Hashable, Work] = {}
        for key in keys:
            if isinstance(key, ForwardKey):
                work[key] = partial(self._run_padded, key)
            else:
                work[key] = partial(self._run_sampler, key)
        return work

    def latest_logits(self, entries: int) -> Tensor:
        """What the latest step's entries were sampled from. The next step overwrites them."""
        return self._logits[:entries, : self._num_real_tokens]

    def synchronize(self) -> None:
        """Wait for all the steps that have been queued."""
        self.backend.platform.synchronize()

    def close(self) -> None:
        """Free the device."""
        backend = self.backend
        vars(self).clear()
        gc.collect()
        backend.close()

    def _prepare_for_sleep(self) -> None:
        platform = self.backend.platform
        platform.enable_sleep()
        if platform.regions:
            for tensors in self.weights.tensors_by_part():
                platform.regions.move_in(tensors)
                platform.release_memory()

    def _prepare_for_steps(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        speculation = self.options.speculative_config
        drafts = draft_limits(speculation, self.max_seqs)
        max_entries = max(self.max_seqs, drafts.sequences * drafts.width)
        is_dense_mla = config.kv_lora_rank and not config.index_topk
        self.buckets = Buckets(
            self.backend.graph_sizes or NO_GRAPHS,
            max_seqs=self.max_seqs,
            max_tokens=self.max_tokens,
            max_drafting_seqs=drafts.sequences,
            draft_width=drafts.width,
            parallel_config=self.mesh.config,
            dense_mla_heads=config.num_attention_heads // self.mesh.tp.size if is_dense_mla else 0,
        )
        self.rows = ops.RequestTable(
            count=max_entries,
            max_len=self.max_len,
            page_size=self.options.block_size,
            vocab_size=config.vocab_size,
            device=self.device,
        )
        # Graphs read and write these four, so their addresses never change.
        self._batch = new_batch(max_entries, self.device)
        self._last_hidden = torch.empty(max_entries, config.hidden_size, dtype=self.dtype, device=self.device)
        self._logits = self._last_hidden.new_empty(max_entries, config.vocab_size)
        self._sampled = self._batch.new_zeros(max_entries)
        self._num_real_tokens = checkpoint.num_real_tokens
        self._scorer = Scorer(self.model, self.rows, self.backend.platform, num_real_tokens=self._num_real_tokens)
        self._contexts = parallel.ContextSplitter(self.mesh, self.rows)
        self._speculator = create_speculator(
            speculation, rows=self.rows, batch=self._batch, model=self.model, contexts=self._contexts
        )
        self.group_heads = group_heads_of(config)
        self.kv_cache = KVCache(self._cache_layout(drafts), self.backend)
        self._group_tables = GroupTables(
            self.kv_cache.layout,
            self.rows,
            max_requests=2 * max_entries,  # A graph has room for so many decodes, and for prefills too.
            max_tokens=max(max_entries, self.max_tokens),
            draft_width=drafts.width,
        )

    def _cache_layout(self, drafts: DraftLimits) -> CacheLayout:
        options = self.options
        workload = Workload(
            max_len=self.max_len,
            max_seqs=self.max_seqs,
            max_tokens=self.max_tokens,
            max_drafts=drafts.sequences * (drafts.width - 1),
            prefix_caching=options.enable_prefix_caching,
            is_max_len_given=options.max_model_len is not None,
        )
        return CacheLayout(self.model.cache_fields, workload, dtype=self.dtype, page_size=options.block_size)

    def _dry_run(self) -> None:
        for run in self.graph_work(self.buckets.keys()).values():
            run()
        for plan in heaviest_plans(
            self.max_tokens, max_seqs=self.max_seqs, max_len=self.max_len, page_size=self.rows.page_size
        ):
            self.execute(plan).sample()
        self._speculator.warm_up()


def check_place(checkpoint: Checkpoint, place: Place) -> None:
    """Refuse a card or a host that cannot run this model with these options."""
    options = checkpoint.options
    check_fitness(
        place.device,
        dtype=platform_of(place).pick_dtype(options.dtype, checkpoint.config.dtype),
        kernels=options.kernels,
        fp8_cache=options.kv_cache_dtype != "auto",
    )
