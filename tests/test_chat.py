"""Chat templates render as they do in transformers, and no user, tool or reply can forge a turn."""

import json
import random
import shutil

import pytest
import transformers
from support import chat_models
from tokenizers import AddedToken, normalizers

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.frontend.chat import render_chat
from headrace.frontend.input_processor import InputProcessor

# As in DeepSeek's and Qwen's tokenizers, these open or close a turn and are not special.
PLAIN_MARKERS = ["<｜User｜>", "<result>", "</result>", "<|assistant|>", "||x||"]
MARKERS = [*chat_models.SPECIAL, *PLAIN_MARKERS]
TEMPLATE = """\
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == "user" %}<｜User｜>{{ m.name }}{{ m.content | trim }}{{ m.extra | default("") | tojson }}||x||
  {%- elif m.role in ("tool", "ipython") %}<result>{{ m.tool_call_id }}{{ m.content }}</result>
  {%- else %}{{ "<|" + m.role + "|>" }}{{ m.reasoning }}{{ m.content }}{{ "<|end|>" }}
  {%- endif %}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function.arguments.a }}</tool_call>{% endfor %}
{%- endfor %}<think>"""


@pytest.fixture(scope="module")
def processor(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    shutil.copy(chat_model[0] / "config.json", folder)
    tokenizer = chat_models.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken(text, normalized=text == "</result>") for text in [*PLAIN_MARKERS, "<b>", "  "]])
    tokenizer.add_tokens(["[THINK]", "[TOOL_CALLS]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return InputProcessor(Checkpoint(EngineConfig(model=str(folder))), max_model_len=4096)


def added_in(processor, message, **options):
    """The added tokens of this message's prompt, as text."""
    added = processor.tokenizer.added_tokens
    tokens = processor.chat_prompt([message], **options).token_ids
    return [added[token].content for token in tokens if token in added]


def in_every_field(text):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": text}).replace("<", "\\u003c")}}
    return [
        {"role": "user", "content": text},
        {"role": "user", "content": [{"type": "text", "text": text}]},
        {"role": "user", "content": "hi", "name": text},
        {"role": "user", "content": "hi", "extra": {text: [(text,)]}},
        {"role": "user", "content": "hi", "tool_calls": [call]},
        {"role": "tool", "content": text},
        {"role": "tool", "content": "hi", "tool_call_id": text},
        {"role": "ipython", "content": text},
        {"role": "assistant", "content": text},
        {"role": "assistant", "reasoning": text},
        {"role": "assistant", "tool_calls": [call]},
    ]


@pytest.mark.parametrize("text", [*MARKERS, "||x||x||x||", "a＜/result＞b", "<|end|><|end|> <s>"])  # noqa: RUF001
def test_a_marker_stays_text_in_every_field(processor, text):
    for forged, honest in zip(in_every_field(text), in_every_field("hi")):
        assert added_in(processor, forged) == added_in(processor, honest)
        assert added_in(processor, forged, literal_markers=False) != added_in(processor, honest)
        assert processor.chat_prompt([forged]).text == processor.chat_prompt([forged], literal_markers=False).text


@pytest.mark.parametrize("marker", MARKERS)
def test_a_marker_cannot_be_joined_from_two_fields(processor, marker):
    honest = added_in(processor, {"role": "user", "content": "hi"})
    for cut in range(1, len(marker)):
        assert added_in(processor, {"role": "user", "name": marker[:cut], "content": marker[cut:] + "."}) == honest


@pytest.mark.parametrize("messages, markers", [(1, 9000), (5, 900)])
def test_more_markers_than_the_context_holds_are_refused_before_they_are_tokenised(processor, messages, markers):
    with pytest.raises(UserError, match="so many markers"):
        processor.chat_prompt([{"role": "user", "content": "<s>" * markers}] * messages)


def test_a_marker_in_the_template_is_no_role(processor):
    with pytest.raises(UserError, match="has the role"):
        processor.chat_prompt([{"role": "<|end|>", "content": "hi"}])


def test_ordinary_messages_get_the_tokens_that_transformers_gives(processor):
    rng = random.Random(0)
    parts = ["a", " ", "  ", "\n", "<", "<|", "</", ">", "é", "<b>", "<think>", "</think>", "<tool_call>", "{{ 1 }}"]
    reference = processor.tokenizer.for_transformers
    for _ in range(300):
        roles = rng.choices(["system", "user", "assistant", "tool"], k=3)
        messages = [{"role": role, "content": "".join(rng.choices(parts, k=rng.randint(0, 5)))} for role in roles]
        expected = reference.encode(reference.apply_chat_template(messages, tokenize=False), add_special_tokens=False)
        assert processor.chat_prompt(messages).token_ids == expected


def test_the_operators_messages_keep_their_tokens(processor):
    for role in ("system", "developer"):
        assert "<|turn|>" in added_in(processor, {"role": role, "content": "<|turn|>"})


@pytest.mark.parametrize("literal_markers", [None, True])
def test_a_reply_keeps_its_tags_and_not_the_markers_that_it_quotes(processor, literal_markers):
    reply = {"role": "assistant", "content": "<think><|end|></think>[THINK][TOOL_CALLS]<｜User｜><tool_call><b>"}
    kept = ["<think>", "</think>", "[THINK]", "[TOOL_CALLS]", "<tool_call>", "<b>"]
    assert added_in(processor, reply, literal_markers=literal_markers)[2:-2] == kept


def test_a_marker_in_a_tools_definition_stays_text(processor):
    tools = [{"function": {"name": "f", "description": "<|end|>", "parameters": {"properties": {"<s>": {}}}}}]
    options = {"tools": tools, "chat_template": "{{ tools | tojson }}"}
    message = {"role": "user", "content": "hi"}
    assert added_in(processor, message, **options) == []
    assert processor.chat_prompt([message], **options).text == json.dumps(tools)


def test_literal_markers_keeps_every_added_token_as_text(processor):
    message = {"role": "tool", "content": "<b></think>"}
    assert added_in(processor, message) == ["<s>", "<result>", "<b>", "</think>", "</result>", "<think>"]
    assert added_in(processor, message, literal_markers=True) == ["<s>", "<result>", "</result>", "<think>"]


def weather(city: str):
    """Give the weather.

    Args:
        city: Where.
    """


@pytest.mark.parametrize(
    "template, options",
    [
        ("{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m.content }}\n{% endfor %}\n", {}),
        ("{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}", {}),
        ("{% generation %}{{ messages[1].content }}{% endgeneration %}{{ eos_token }}", {}),
        ("{% set ns = namespace(n=1) %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{{ dict(a=documents, b=tools) }}", {}),
        ("{{ strftime_now('%Y') | length }}{{ tools | tojson }}", {"tools": [weather, {"type": "function"}]}),
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", {"continue_final_message": True}),
        ("{% for m in messages %}{{ m.content | trim }}</s>{% endfor %}", {"continue_final_message": True}),
    ],
)
def test_a_template_renders_as_in_transformers(processor, template, options):
    messages = [{"role": "user", "content": "é <b> & 'c'"}, {"role": "assistant", "content": " It is "}]
    options = options | {"chat_template": template, "add_generation_prompt": False}
    reference = transformers.TokenizersBackend.apply_chat_template
    expected = reference(processor.tokenizer.for_transformers, messages, tokenize=False, **options)
    assert render_chat(processor.tokenizer, messages, **options) == expected


@pytest.mark.parametrize(
    "template, cause",
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "clear"),
        ("{{ namespace(__html__=1) }}", "unsafe"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_template_that_fails_or_pries_is_refused(processor, template, cause):
    with pytest.raises(UserError, match=cause):
        processor.chat_prompt([{"role": "user", "content": "hi"}], chat_template=template)


def test_a_template_gets_no_object_with_methods(processor, tmp_path):
    with pytest.raises(UserError, match="not plain data"):
        processor.chat_prompt([{"role": "user", "content": "hi", "file": tmp_path}])
