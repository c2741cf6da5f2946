"""The least time that the hardware needs for a step, from a model's config.json. It is a part of `everywhere.py`.

A step takes the longer of its arithmetic and its reads. Each matrix that it needs is read once, and so is the cache of
a decode. Only matrix products and attention are counted, and tokens are taken to choose their experts at random.
The layers must all be alike: GQA or MLA with a query latent, and a dense MLP or Qwen's experts.
"""

from dataclasses import dataclass

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
QUANTIZED_BYTES = {"int8": 1 + 2 / 32, "int4": 0.5 + 2 / 32}  # with a 16-bit scale for every 32


@dataclass
class Attention:
    weights: int
    cached: int  # elements for each token
    prefill_products: int  # multiply-adds for each pair of a query and a key
    decode_products: int


def count_gqa(config):
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return Attention(
        weights=2 * config["hidden_size"] * (queries + keys),
        cached=2 * keys,
        prefill_products=2 * queries,
        decode_products=2 * queries,
    )


def count_mla(config):
    """A prefill counts as expanded and a decode as absorbed, since those forms need the least."""
    heads = config["num_attention_heads"]
    latent = config["kv_lora_rank"]
    nope = config["qk_nope_head_dim"]
    rope = config["qk_rope_head_dim"]
    value = config["v_head_dim"]
    down = config["hidden_size"] * (config["q_lora_rank"] + latent + rope)
    up = heads * (config["q_lora_rank"] * (nope + rope) + latent * (nope + value))
    return Attention(
        weights=down + up + heads * value * config["hidden_size"],
        cached=latent + rope,
        prefill_products=heads * (nope + rope + value),
        decode_products=heads * (2 * latent + rope),
    )


class Limit:
    def __init__(self, config, *, dtype, quantization, gflops, gbytes):
        self._flops_per_s = gflops * 1e9
        self._bytes_per_s = gbytes * 1e9
        self._cache_bytes = ELEMENT_BYTES[dtype]
        self._weight_bytes = QUANTIZED_BYTES.get(quantization, ELEMENT_BYTES[dtype])
        self._layers = config["num_hidden_layers"]
        self._head = config["hidden_size"] * config["vocab_size"]
        self._attention = count_mla(config) if "kv_lora_rank" in config else count_gqa(config)
        # A dense MLP is one expert, which every token chooses.
        self._expert = 3 * config["hidden_size"] * config.get("moe_intermediate_size", config["intermediate_size"])
        self._experts = config.get("num_experts", 1)
        self._experts_per_token = config.get("num_experts_per_tok", 1)

    def prefill_seconds(self, batch, length):
        pairs = batch * length * (length + 1) / 2
        products = pairs * self._attention.prefill_products
        return self._seconds(batch, tokens=batch * length, attention_products=products, cached_tokens=0)

    def decode_seconds(self, batch, context):
        products = batch * context * self._attention.decode_products
        return self._seconds(batch, tokens=batch, attention_products=products, cached_tokens=batch * context)

    def _seconds(self, batch, *, tokens, attention_products, cached_tokens):
        layer_products = tokens * (self._attention.weights + self._experts_per_token * self._expert)
        products = self._layers * (layer_products + attention_products) + batch * self._head

        unchosen = (1 - self._experts_per_token / self._experts) ** tokens
        layer_weights = self._attention.weights + (1 - unchosen) * self._experts * self._expert
        weight_bytes = (self._layers * layer_weights + self._head) * self._weight_bytes
        cache_bytes = self._layers * cached_tokens * self._attention.cached * self._cache_bytes
        return max(2 * products / self._flops_per_s, (weight_bytes + cache_bytes) / self._bytes_per_s)
