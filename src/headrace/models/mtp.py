"""The multi-token-prediction (MTP) layer: one more block, which guesses the token after the next."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.experts import Experts
from headrace.layers.linear import Linear
from headrace.layers.residual import Residual
from headrace.layers.vocabulary import Vocabulary
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import PRE_NORMS, BuildBlock


class PredictorNames(NamedTuple):
    """Where a checkpoint keeps the layer. The other names follow `prefix`."""

    prefix: str
    block: str = ""
    projection: str = "eh_proj"
    token_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    final_norm: str = "shared_head.norm"


_QWEN_NAMES = PredictorNames(
    prefix="mtp",
    block="layers.0",
    projection="fc",
    token_norm="pre_fc_norm_embedding",
    hidden_norm="pre_fc_norm_hidden",
    final_norm="norm",
)


def predictor_names(config: ModelConfig) -> PredictorNames:
    """Qwen keeps the layer apart, and the other families number it after the last block."""
    if config.linear_num_key_heads:
        return _QWEN_NAMES
    return PredictorNames(f"model.layers.{config.num_hidden_layers}")


class MultiTokenPredictor:
    """At position p it takes token p and the hidden state of p - 1, so its cache depends on no later token."""

    def __init__(
        self, weights: Weights, config: ModelConfig, *, build_block: BuildBlock, vocabulary: Vocabulary
    ) -> None:
        names = predictor_names(config)
        weights = weights / names.prefix
        block_weights = weights / names.block if names.block else weights
        hidden = config.hidden_size
        eps = config.rms_norm_eps
        self.dtype = weights.backend.dtype
        self._vocabulary = vocabulary
        self._tp = weights.mesh.tp
        self._projection = Linear.load(weights.for_tensors(), {names.projection: hidden}, 2 * hidden)
        self._token_norm = weights.norm(names.token_norm, hidden, eps)
        self._hidden_norm = weights.norm(names.hidden_norm, hidden, eps)
        self._block = build_block(block_weights, config.num_hidden_layers)
        self.cache_fields = self._block.attention.cache_fields
        self._final_norm = weights.norm(names.final_norm, hidden, eps)
        self._norms = [*PRE_NORMS.load(block_weights, config), self._final_norm]

    def inputs(self, tokens: Tensor, previous: Tensor) -> Tensor:
        """The block's inputs, from each token and the normalized hidden state of the token before it.

        Where that state is unknown it is zero, and so is the input.
        """
        embedded = ops.rms_norm(self._vocabulary.embed(tokens), self._token_norm)
        embedded = embedded * previous.any(1, keepdim=True)
        hidden = ops.rms_norm(previous, self._hidden_norm)
        return self._projection(torch.cat([embedded, hidden], 1))

    def write_cache(self, inputs: Tensor, step: ops.Step) -> Residual:
        """Run the attention alone, which fills this layer's cache."""
        residual = Residual(inputs, self._norms, scale=1.0, tp=self._tp)
        self._block.attention(residual, step)
        return residual

    def predict(self, inputs: Tensor, step: ops.Step) -> tuple[Tensor, Tensor]:
        """Logits for the next position, and the hidden state that a further guess starts from."""
        residual = self.write_cache(inputs, step)
        self._block.mlp(residual, step)
        logits = self._vocabulary.logits(residual.total, self._final_norm)
        return logits, ops.rms_norm(residual.total, self._final_norm)

    def serve_peers(self, peer_tokens: int) -> None:
        if isinstance(self._block.mlp, Experts):
            self._block.mlp.serve_peers(scale=1.0, peer_tokens=peer_tokens)
