"""Small checkpoints with a multi-token-prediction layer, and that layer in plain PyTorch."""

import torch
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RMSNorm

from support import tiny_models


class Predictor(torch.nn.Module):
    """Its block is the one layer of a model of the same family, whose final norm is the head's."""

    def __init__(self, model, block):
        super().__init__()
        hidden = model.config.hidden_size
        self.model, self.block = model, block.model
        self.enorm, self.hnorm = (DeepseekV3RMSNorm(hidden, model.config.rms_norm_eps) for _ in range(2))
        self.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)
        for norm in (self.enorm, self.hnorm):
            norm.weight.data.normal_(1, 0.2)

    @torch.no_grad()
    def drafts(self, tokens, count):
        """The guesses that follow these tokens, and the logits of each."""
        tokens, logits = list(tokens), []
        previous = torch.nn.functional.pad(
            self.model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0], (0, 0, 1, 0)
        )
        for _ in range(count):
            embedded = self.enorm(self.model.model.embed_tokens(torch.tensor(tokens)))
            inputs = self.eh_proj(torch.cat([embedded, self.hnorm(previous)], 1))
            inputs[0] = 0  # Nothing comes before the first token.
            hidden = self.block(inputs_embeds=inputs[None]).last_hidden_state[0, -1:]
            logits.append(self.model.lm_head(hidden)[0])
            tokens.append(int(logits[-1].argmax()))
            previous = torch.cat([previous, hidden])
        return tokens[-count:], torch.stack(logits)


def save(family, folder, **overrides):
    model = tiny_models.save(family, folder, num_nextn_predict_layers=1, **overrides)
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
    one_layer["mlp_layer_types"] = ["sparse"]
    is_qwen = family.startswith("qwen")
    if is_qwen:
        one_layer |= {"layer_types": ["full_attention"], "mlp_only_layers": []}
    predictor = Predictor(model, tiny_models.save(family, folder / "block", **overrides | one_layer))
    prefix, weights = f"model.layers.{model.config.num_hidden_layers}.", load_file(folder / "model.safetensors")
    for name, tensor in load_file(folder / "block/model.safetensors").items():
        if name.startswith("model.layers.0.") or name == "model.norm.weight":
            weights[name.replace("model.layers.0.", prefix).replace("model.norm", prefix + "shared_head.norm")] = tensor
    weights |= {
        f"{prefix}{name}.weight": getattr(predictor, name).weight.data for name in ("enorm", "hnorm", "eh_proj")
    }
    if is_qwen:
        weights = dict(_as_qwen_stores(name, tensor, prefix) for name, tensor in weights.items())
    save_file(
        {name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return model, predictor


def _as_qwen_stores(name, tensor, prefix):
    if not name.startswith(prefix):
        return name, tensor
    match name.removeprefix(prefix):
        case "enorm.weight":
            return "mtp.pre_fc_norm_embedding.weight", tensor - 1
        case "hnorm.weight":
            return "mtp.pre_fc_norm_hidden.weight", tensor - 1
        case "eh_proj.weight":
            return "mtp.fc.weight", tensor
        case "shared_head.norm.weight":
            return "mtp.norm.weight", tensor
        case in_block:
            return f"mtp.layers.0.{in_block}", tensor
