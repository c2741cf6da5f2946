"""What every family shares: an embedding, blocks, and an output head."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from torch import Tensor

from headrace import ops
from headrace.kv_cache.field import CacheField
from headrace.layers.experts import Experts
from headrace.layers.vocabulary import Vocabulary
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import PRE_NORMS, Block, BlockNorms, BuildBlock, Sublayer
from headrace.models.mtp import MultiTokenPredictor, predictor_names
from headrace.models.parts import FINAL_NORM, VOCABULARY, Part

T = TypeVar("T")


class Multipliers(NamedTuple):
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


class Decoder:
    predictor: MultiTokenPredictor  # only after `load_predictor`

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        build_block: BuildBlock,
        multipliers: Multipliers | None = None,
        *,
        block_norms: BlockNorms = PRE_NORMS,
        tables: Sequence[Tensor] = (),
    ) -> None:
        """`tables` are RoPE tables that the family has made itself. Blocks hold them, and they are not weights."""
        self.tables = tables
        self._residual_type = block_norms.residual
        self.mesh = weights.mesh
        self.multipliers = multipliers or Multipliers()
        self.parts: dict[str, Part] = {}
        self.vocabulary = self._load_part(VOCABULARY, weights, partial(Vocabulary, config=config))
        self.sublayers: list[Sublayer] = []
        self.norms: list[ops.Norm] = []  # each block's, and then the one before the head
        self.cache_fields: list[CacheField] = []
        self._build_block = build_block
        for layer in range(config.num_hidden_layers):
            load = partial(_load_layer, config=config, build_block=build_block, norms=block_norms, layer=layer)
            block, norms = self._load_part(f"model.layers.{layer}", weights, load)
            self.sublayers += [block.attention, block.mlp]
            self.norms += norms
            self.cache_fields += block.attention.cache_fields
            weights.on_layer_loaded()
        load_norm = partial(Weights.norm, name=FINAL_NORM, width=config.hidden_size, eps=config.rms_norm_eps)
        self.norms.append(self._load_part(FINAL_NORM, weights, load_norm))

    def load_predictor(self, weights: Weights, config: ModelConfig) -> None:
        """Add the multi-token-prediction layer."""
        load = partial(MultiTokenPredictor, config=config, build_block=self._build_block, vocabulary=self.vocabulary)
        self.predictor = self._load_part(predictor_names(config).prefix, weights, load)
        self.cache_fields += self.predictor.cache_fields

    def __call__(self, step: ops.Step) -> Tensor:
        """Every token's hidden state, before the final norm."""
        # The ranks that share out the vocabulary must all look up the same tokens.
        embedded = self.vocabulary.embed(step.context.all_tokens(step), self.multipliers.embedding)
        h = step.context.own_rows(embedded)
        residual = self._residual_type(h, self.norms, scale=self.multipliers.residual, tp=self.mesh.tp)
        for sublayer in self.sublayers:
            sublayer(residual, step)
        return step.context.gather_rows(residual.total)

    def logits(self, h: Tensor, out: Tensor | None = None) -> Tensor:
        return self.vocabulary.logits(h, self.norms[-1], scale=self.multipliers.logits, out=out)

    def serve_peers(self, peer_tokens: int) -> None:
        """Run this rank's experts for the other replicas, in a step in which its own has no tokens."""
        for sublayer in self.sublayers:
            if isinstance(sublayer, Experts):
                sublayer.serve_peers(self.multipliers.residual, peer_tokens)

    def _load_part(self, name: str, weights: Weights, load: Callable[[Weights], T]) -> T:
        loaded = load(weights)
        self.parts[name] = Part(loaded, load)
        return loaded


def _load_layer(
    weights: Weights, *, config: ModelConfig, build_block: BuildBlock, norms: BlockNorms, layer: int
) -> tuple[Block, list[ops.Norm]]:
    weights = weights / "model.layers" / layer
    return build_block(weights, layer), norms.load(weights, config)
