"""DeepSeek's multi-token-prediction layer: one more block, which guesses the token after the next."""

from typing import Any

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.experts import Experts
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.models.decoder import Decoder


class MultiTokenPredictor:
    """At position p it takes token p and the hidden state of p - 1, so its cache depends on no later token."""

    def __init__(self, weights: Weights, config: Any, decoder: Decoder) -> None:
        index, hidden, self._decoder, self._tp = config.num_hidden_layers, config.hidden_size, decoder, weights.mesh.tp
        block = weights / "model.layers" / index
        self._projection = weights.backend.pack_weight(block.take("eh_proj.weight", hidden, 2 * hidden))
        names = "enorm", "hnorm", "input_layernorm", "post_attention_layernorm", "shared_head.norm"
        self._token_norm, self._hidden_norm, *self._norms = (
            block.norm(name, hidden, config.rms_norm_eps) for name in names
        )
        self._attention, self._mlp = decoder.build_block(block, index)
        decoder.cache_fields += self._attention.cache_fields

    def inputs(self, tokens: Tensor, previous: Tensor) -> Tensor:
        """`previous` comes after a final norm. Where it is unknown it is zero, and so are the key and the value."""
        embedded = ops.rms_norm(self._decoder.vocabulary.embed(tokens, 1.0), self._token_norm)
        both = embedded * previous.any(1, keepdim=True), ops.rms_norm(previous, self._hidden_norm)
        return ops.linear(torch.cat(both, 1), self._projection)

    def write_cache(self, inputs: Tensor, step: ops.Step) -> Residual:
        """Fills this layer's cache."""
        self._attention(stream := Residual(inputs, self._norms, 1.0, self._tp), step)
        return stream

    def predict(self, inputs: Tensor, step: ops.Step) -> tuple[Tensor, Tensor]:
        """Logits for the next position, and the hidden state that a further guess starts from."""
        self._mlp(stream := self.write_cache(inputs, step), step)
        logits = self._decoder.vocabulary.logits(stream.residual, self._norms[-1], 1.0, None)
        return logits, ops.rms_norm(stream.residual, self._norms[-1])

    def serve_peers(self) -> None:
        if isinstance(self._mlp, Experts):
            self._mlp.serve_peers(1.0, 0)
