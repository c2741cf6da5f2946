"""A tiny random model with a byte-level tokenizer, reasoning tokens and a chat template."""

import json
import shutil

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from support import tiny_models

SPECIAL = ["<pad>", "<s>", "</s>", "<|turn|>", "<|end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
BOS, EOS, TURN, OTHER_EOS = 1, 2, 3, 4
NUM_TOKENS = len(SPECIAL) + 256 + len(MARKERS)
VOCAB = NUM_TOKENS + 14  # The output layer is padded.
POISON = VOCAB - 1  # In a prompt, it makes the logits NaN.
CONTEXT = 2**16  # So long that a request which fills it outlasts any test.
TEMPLATE = """\
{{- bos_token }}
{%- if tools %}Call with <tool_call>: {{ tools | map(attribute="function.name") | join(",") }}{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:{{ {"on": "<think>", "off": "</think>"}.get(thinking, "") }}
{%- endif %}"""


def make_tokenizer():
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save(folder):
    """Returns transformers' model of it."""
    model = tiny_models.save(
        "llama", folder, vocab_size=VOCAB, max_position_embeddings=CONTEXT, tie_word_embeddings=False
    )
    model.get_input_embeddings().weight.data[POISON] = float("nan")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, OTHER_EOS]}))
    return model


def copy_for_harmony(source, folder):
    """The same model with gpt-oss's special tokens, no chat template, and only <|return|> listed as an end."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.jinja"), dirs_exist_ok=True)
    tokenizer = make_tokenizer()
    names = ["start", "channel", "constrain", "message", "return", "call"]
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    tokenizer.eos_token = "<|return|>"
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    return folder
