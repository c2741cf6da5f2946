"""Conversations as clients send them reach each kind of template whole, and DeepSeek gets its makers' prompts."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.frontend.chat import render_chat
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.reply import Event, ReplyParser
from headrace.frontend.shipped_templates import read_shipped, template_for
from headrace.frontend.stop_strings import AnswerStopChecker
from headrace.frontend.template_traits import choose_tool_format
from headrace.messages import Reasoning, Update
from headrace.sampling_params import SamplingParams

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
FUNCTION = {"name": "find", "description": "Finds.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANY_ROLE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
OLD_ANSWERS = "{%% for m in messages %%}{{ '%s' if m.role == 'assistant' }}{{ m.content }}{%% endfor %%}"
CALLS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id }}{{ m.content }}"
    "{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}"
)


def user(text="Hi"):
    return {"role": "user", "content": text}


def calling(*arguments, content=None, ids="abc"):
    functions = [{"arguments": each, "name": "find"} for each in arguments]
    calls = [{"id": call_id, "function": function} for call_id, function in zip(ids, functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(call_id, text="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def tokenizer(template, added=(), tekken_version=None):
    added_tokens = dict(enumerate(map(AddedToken, added)))
    return SimpleNamespace(
        chat_template=template,
        special_tokens_map={"bos_token": BOS},
        added_tokens=added_tokens,
        tekken_version=tekken_version,
    )


def render(template, *messages, **options):
    return render_chat(tokenizer(template), list(messages), **options)


@pytest.fixture(scope="module")
def processor(chat_model):
    return InputProcessor(Checkpoint(EngineConfig(model=str(chat_model[0]))), max_model_len=4096)


@pytest.mark.parametrize(
    "message, shown",
    [
        ({"role": "assistant", "content": None, "refusal": "No."}, "[assistant]No."),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, "[assistant]No."),
        ({"role": "user", "content": [{"type": "input_text", "text": "a"}, "b"]}, "[user]a\nb"),
        ({"role": "tool", "content": None}, "[tool]"),
        ({"role": "tool", "content": []}, "[tool]"),
        ({"role": "function", "name": "find", "content": "a"}, "[tool]a"),
        ({"role": "critic", "content": "a"}, "[critic]a"),
    ],
)
def test_a_message_reaches_the_template(message, shown):
    assert render(ANY_ROLE, message) == shown


@pytest.mark.parametrize("role, shown", [("critic", "critic: a"), ("content", "content: a"), ("developer", "a")])
def test_a_role_that_the_template_would_skip_is_still_shown(role, shown):
    template = "{% for m in messages if m.role in ('user', 'system') %}{{ m['content'] }}{% endfor %}{# 'developer' #}"
    assert render(template, {"role": role, "content": "a"}) == shown


@pytest.mark.parametrize("arguments", ['{"what": "unfini', "[1]", "", None, "[" * 10_000])
def test_broken_arguments_are_shown_as_none(arguments):
    template = CALLS.replace("CALL", "{{ c.function.name }}{{ c.function.arguments | tojson }}")
    assert render(template, calling(arguments)) == "[assistant]find{}"


def test_the_older_function_call_is_a_call():
    message = {"role": "assistant", "function_call": {"name": "find", "arguments": '{"a": 1}'}}
    assert render(CALLS.replace("CALL", "{{ c.function.arguments.a }}{{ c.function.name }}"), message).endswith("1find")


def test_calls_are_written_as_content_for_a_template_that_shows_none():
    granite = ANY_ROLE + "{# <|start_of_role|> <|tool_call|> #}"
    shown = '[assistant]On it.<|tool_call|>[{"name": "find", "arguments": {"a": "é"}}]'
    assert render(granite, calling('{"a":"é"}', content="On it.")) == shown


def test_content_is_null_for_a_template_that_shows_calls_only_then():
    template = (
        "{% for m in messages %}|{% if m.content is none %}{{ m.tool_calls[0].function.name }}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    assert render(template, calling("{}"), calling("{}", content="On it.")) == "|find|On it.|find"


def test_parallel_calls_are_taken_apart_for_a_template_that_allows_one():
    call = "{{ raise_exception('one only') if loop.index > 1 }}{{ c.function.name }}{{ c.id }}"
    shown = render(CALLS.replace("CALL", call), calling("{}", "{}"), result("b"), result("a"))
    assert shown == "[assistant]findb[tool]bok[assistant]finda[tool]aok"


def test_results_keep_the_order_of_calls_that_were_sent_apart():
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}"
    calls = calling("{}", ids="a"), calling("{}", ids="b")
    assert render(template, *calls, result("a", "first "), result("b", "second")).endswith("first second")


def test_a_user_may_follow_a_result_where_the_template_wants_an_answer_first():
    check = "{{ raise_exception('answer first') if loop.index > 1 and loop.previtem.role + m.role == 'tooluser' }}"
    template = CALLS.replace("CALL", "{{ c.function.name }}").replace("[", check + "[", 1)
    shown = render(template, user(), calling("{}"), result("a"), user())
    assert shown == "[user]Hi[assistant]find[tool]aok[assistant] [user]Hi"


def test_system_messages_are_gathered_for_a_template_that_allows_one():
    template = "{% for m in messages %}{{ '[%s]' % m.content if loop.first or m.role != 'system' }}{% endfor %}"
    system = {"role": "system", "content": "a"}
    assert render(template, system, user(), {"role": "developer", "content": "b"}) == "[a\n\nb][Hi]"


def test_mistral_gets_ids_of_nine_characters_and_keeps_its_system_message():
    template = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "|{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}"
        "[TOOL_CALLS][{{ c.function | tojson }}]{{ c.id }}{% endfor %}{% endfor %}"
    )
    system = {"role": "system", "content": "Be brief."}
    shown = render(template, system, user(), calling("{}", ids=["call_from_elsewhere"]), result("call_from_elsewhere"))
    call = re.escape('[TOOL_CALLS][{"name": "find", "arguments": {}}]')
    assert re.fullmatch(rf"\|Be brief.\n\nHi\|{call}([0-9a-z]{{9}})\|ok\1", shown)
    assert render(template, calling("{}", ids=["abcDEF123"])).endswith("abcDEF123")


@pytest.mark.parametrize(
    "written_id, numbers",
    [("{{ c.id }}", "011022"), ("functions.{{ c.function.name }}:{{ loop.index0 }}", "011000")],
    ids=["the template shows the id", "the template counts in each turn"],
)
def test_kimi_gets_its_own_ids_on_calls_and_results(written_id, numbers):
    call = f"<|tool_call_begin|>{written_id}<|tool_call_argument_begin|>{{{{ c.function.arguments | tojson }}}}"
    template = CALLS.replace("CALL", call + "<|tool_call_end|>")
    shown = render(template, calling("{}", "{}"), result("b"), result("a"), calling("{}"), result("a"))
    assert "".join(re.findall(r"functions\.find:(\d)", shown)) == numbers


def test_a_template_may_keep_a_queue_of_its_own():
    template = (
        "{% set q = namespace(ids=messages) %}{{ q.ids.append(1) or q.ids.pop(0).content }}{{ messages | length }}"
    )
    assert render(template, user()) == "Hi1"


def test_markup_that_only_resembles_a_format_is_not_taken_for_it():
    template = CALLS.replace("CALL", "<tool_call>{{ c.function.name }}(a=1)</tool_call>")
    assert choose_tool_format(template) is None
    assert choose_tool_format(template, "hermes").name == "hermes"
    assert choose_tool_format("[TOOL_CALLS] [ARGS]", "mistral").name == "mistral_v11"


def test_whether_tools_are_shown_does_not_depend_on_the_users_words(processor):
    assert not processor.chat_prompt([user("find it")], tools=TOOLS, chat_template=ANY_ROLE).shows_tools
    assert processor.chat_prompt([user()], tools=TOOLS).shows_tools


def test_documents_reach_the_template_as_text_or_are_refused(processor):
    documents = [{"text": "a<|turn|>"}]
    prompt = processor.chat_prompt([user()], documents=documents, chat_template="{{ documents[0].text }}")
    assert prompt.text == "a<|turn|>" and len(prompt.token_ids) == len(prompt.text)
    with pytest.raises(UserError, match="leaves documents out"):
        processor.chat_prompt([user()], documents=documents)


@pytest.mark.parametrize("priority", [-1, 1])
def test_a_priority_is_refused_under_the_default_policy(processor, priority):
    prompt = processor.chat_prompt([user()])
    prompt.priority = priority
    with pytest.raises(UserError, match="--scheduling-policy priority"):
        processor.open(prompt, processor.check_params(SamplingParams()))


def test_special_tokens_are_added_only_on_request(processor):
    plain = processor.chat_prompt([user()]).token_ids
    assert processor.chat_prompt([user()], add_special_tokens=True).token_ids == [plain[0], *plain]


@pytest.mark.parametrize(
    "template, effort, kwargs, shown",
    [
        ("{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}", "none", {}, "False False none"),
        ("{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}", "low", {}, "True True low"),
        ("{{ enable_thinking }} {{ thinking }}", "high", {"enable_thinking": False}, "False "),
        ("{{ enable_thinking is defined }}", None, {}, "False"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "low", {}, "high"),
        ("{{ '<think>\n' }}", "none", {}, "<think>\n\n</think>\n\n"),
        (OLD_ANSWERS % "<think></think>", "none", {}, "Hi<think></think>"),
        (OLD_ANSWERS % "<think></think>", "low", {}, "Hi"),
        (OLD_ANSWERS % "", "none", {}, "Hi"),
    ],
)
def test_reasoning_effort_switches_thinking(template, effort, kwargs, shown):
    assert render(template, user(), reasoning_effort=effort, chat_template_kwargs=kwargs) == shown


@pytest.mark.parametrize(
    "final, ending, reasons",
    [
        ({"content": "<think>Three "}, "<｜Assistant｜><think>Three ", True),
        ({"content": None, "reasoning": "Three"}, "<｜Assistant｜><think>Three", True),
        ({"content": "It is"}, "<｜Assistant｜></think>It is", False),
        ({"content": "Write <think>"}, "Write <think>", False),
    ],
)
def test_a_continued_turn_goes_on_where_it_stopped(processor, final, ending, reasons):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    messages = [user(), {"role": "assistant"} | final]
    prompt = processor.chat_prompt(messages, chat_template=read_shipped("deepseek_v32"), **options)
    assert prompt.text.endswith(ending)
    assert bool(prompt.reasoning and prompt.reasoning.is_open and prompt.reasoning.is_continued) == reasons


@pytest.mark.parametrize(
    "text, is_open, stops, shown, stop",
    [
        ("a\nb</think>\n\nc\nd", True, ("\n",), "a\nb</think>\n\nc", "\n"),
        (" <think>ab</think>cab", False, ("ab",), " <think>ab</think>c", "ab"),
        (" <thab", False, ("ab",), " <th", "ab"),
        ("a</think>b", True, ("</think>",), "a", "</think>"),
        ("ab</thi", True, ("ab",), "ab</thi", None),
    ],
)
def test_stop_strings_spare_the_reasoning_however_it_is_cut(text, is_open, stops, shown, stop):
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        checker = AnswerStopChecker(stops, False, Reasoning(opener=None, is_open=is_open))
        output, found = "", None
        for piece in pieces:
            if not found:
                new, found = checker.push(piece)
                output += new
        assert (output + ("" if found else checker.flush()), found) == (shown, stop)


LOOP = [
    {"role": "system", "content": "S"},
    user("U"),
    calling('{"a": "é"}', '{"b": [1]}') | {"reasoning": "R"},
    result("a", "1"),
    result("b", "2"),
]


def test_deepseek_v32_gets_the_prompt_of_its_makers_encoder():
    template = template_for(tokenizer(None, added=["｜DSML｜", "<｜User｜>"]))
    calls = (
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="find">\n'
        '<｜DSML｜parameter name="a" string="true">é</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="find">\n<｜DSML｜parameter name="b" string="false">[1]</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜function_calls>{EOS}"
        "\n\n<function_results>\n<result>1</result>\n<result>2</result>\n</function_results>\n\n"
    )
    start = f"{BOS}S<｜User｜>U<｜Assistant｜>"
    assert render(template, *LOOP) == f"{start}</think>{calls}</think>"
    assert render(template, *LOOP, reasoning_effort="high") == f"{start}<think>R</think>{calls}<think>"
    later = render(template, *LOOP, {"role": "assistant", "content": "A"}, user("V"), reasoning_effort="high")
    assert later == f"{start}</think>{calls}</think>A{EOS}<｜User｜>V<｜Assistant｜><think>"
    shown = render(template, *LOOP[:2], tools=TOOLS)
    assert shown.startswith(f"{BOS}S\n\n## Tools\n\nYou have access to a set of tools")
    assert shown.endswith(f"<functions>\n{json.dumps(FUNCTION)}\n</functions>\n<｜User｜>U<｜Assistant｜></think>")
    assert template_for(tokenizer(None, added=["<｜User｜>"])) is None


def without_tools(name, settings=""):
    """Stands in for a published template, which writes the same turns and never shows tools."""
    return settings + "{% set tools = none %}" + read_shipped(name)


def test_deepseek_v3_and_r1_get_the_prompt_of_their_makers_guide():
    call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n```json\n%s\n```<｜tool▁call▁end｜>"
    first, second = call % '{"a": "é"}', call % '{"b": [1]}'
    turn = (
        f"<｜User｜>U<｜Assistant｜><｜tool▁calls▁begin｜>{first}\n{second}<｜tool▁calls▁end｜>{EOS}"
        "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>1<｜tool▁output▁end｜>\n"
        "<｜tool▁output▁begin｜>2<｜tool▁output▁end｜><｜tool▁outputs▁end｜>"
    )
    tools = "\n\n## Tools\n\n### Function\n\nYou have the following functions available:\n\n- `find`:\n```json\n"
    v3 = template_for(tokenizer(without_tools("deepseek_v3")))
    assert render(v3, *LOOP, tools=TOOLS) == f"{BOS}S{tools}{json.dumps(FUNCTION, indent=4)}\n```{turn}"
    r1 = template_for(tokenizer(without_tools("deepseek_v3", '{% set reply_start = "<think>\\n" %}')))
    assert render(r1, user("U"), tools=TOOLS).endswith("\n```<｜User｜>U<｜Assistant｜><think>\n")


def test_deepseek_v31_gets_the_prompt_of_its_model_card():
    shown = render(template_for(tokenizer(without_tools("deepseek_v31"))), *LOOP, tools=TOOLS)
    assert shown.startswith(
        f"{BOS}S\n\n## Tools\nYou have access to the following tools:\n\n"
        '### find\nDescription: Finds.\n\nParameters: {"type": "object"}\n\nIMPORTANT: ALWAYS adhere'
    )
    assert shown.endswith(
        "without separators or spaces<｜User｜>U<｜Assistant｜></think><｜tool▁calls▁begin｜>"
        '<｜tool▁call▁begin｜>find<｜tool▁sep｜>{"a": "é"}<｜tool▁call▁end｜>'
        f'<｜tool▁call▁begin｜>find<｜tool▁sep｜>{{"b": [1]}}<｜tool▁call▁end｜><｜tool▁calls▁end｜>{EOS}'
        "<｜tool▁output▁begin｜>1<｜tool▁output▁end｜><｜tool▁output▁begin｜>2<｜tool▁output▁end｜>"
    )


def test_a_template_that_was_only_saved_again_is_replaced_and_a_changed_one_is_kept():
    assert template_for(tokenizer(without_tools("deepseek_v3") + '{{ "" }}\n\n')).endswith(read_shipped("deepseek_v3"))
    changed = "Be a pirate." + without_tools("deepseek_v3")
    assert template_for(tokenizer(changed)) == changed


@pytest.mark.parametrize(
    "version, family, call, answer",
    [
        ("v7", "mistral", '[{"name": "find", "arguments": {"a": 1}, "id": "abcdef123"}]', "abcdef123[TOOL_CONTENT]ok"),
        ("v11", "mistral_v11", 'find[CALL_ID]abcdef123[ARGS]{"a": 1}', "abcdef123[TOOL_CONTENT]ok"),
        ("v13", "mistral_v11", 'find[ARGS]{"a": 1}', "ok"),
    ],
)
def test_a_folder_with_only_tekken_gets_the_prompt_of_mistrals_encoder(version, family, call, answer):
    template = template_for(tokenizer(None, tekken_version=version))
    shown = render(template, *LOOP[:2], calling('{"a": 1}', ids=["abcdef123"]), result("abcdef123"), tools=TOOLS)
    assert shown == (
        f"<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][AVAILABLE_TOOLS]{json.dumps(TOOLS)}[/AVAILABLE_TOOLS][INST]U[/INST]"
        f"[TOOL_CALLS]{call}</s>[TOOL_RESULTS]{answer}[/TOOL_RESULTS]"
    )
    assert choose_tool_format(template).name == family


@pytest.mark.parametrize("content, shown", [('a "b"', r'"a \"b\""'), ('{"a": 1}', '{"a": 1}'), ("-1.5", "-1.5")])
def test_tekken_version_3_puts_the_system_message_in_the_last_user_turn(content, shown):
    template = template_for(tokenizer(None, tekken_version="v3"))
    earlier = [*LOOP[:2], {"role": "assistant", "content": "A"}, user("V")]
    turn = [calling('{"a": 1}', ids=["abcdef123"]), result("abcdef123", content)]
    assert render(template, *earlier, *turn, tools=TOOLS) == (
        f"<s>[INST]U[/INST]A</s>[AVAILABLE_TOOLS]{json.dumps(TOOLS)}[/AVAILABLE_TOOLS][INST]S\n\nV[/INST]"
        '[TOOL_CALLS][{"name": "find", "arguments": {"a": 1}, "id": "abcdef123"}]</s>'
        f'[TOOL_RESULTS]{{"content": {shown}, "call_id": "abcdef123"}}[/TOOL_RESULTS]'
    )
    assert choose_tool_format(template).name == "mistral"


def test_mistrals_reasoning_is_shown_again_only_to_a_model_that_has_the_tags():
    chat = [user(), {"role": "assistant", "content": "A", "reasoning": "R"}]
    for added, shown in [(["[THINK]", "[/THINK]"], "[THINK]R[/THINK]A"), ([], "A")]:
        template = template_for(tokenizer(None, added, tekken_version="v13"))
        assert render(template, *chat) == f"<s>[INST]Hi[/INST]{shown}</s>"


def test_mistrals_reasoning_is_split_off_and_spared_by_stop_strings(chat_model, tmp_path):
    folder = shutil.copytree(chat_model[0], tmp_path / "model")
    for file in folder.glob("*.json*"):
        file.write_text(file.read_text().replace("<think>", "[THINK]").replace("</think>", "[/THINK]"))
    processor = InputProcessor(Checkpoint(EngineConfig(model=str(folder))), max_model_len=4096)
    prompt = processor.chat_prompt([user()], chat_template=ANY_ROLE)
    (choice,) = processor.open(prompt, processor.check_params(SamplingParams(stop=["b"])))
    tokens = processor.encode("[THINK]ab[/THINK]cb", add_special_tokens=False)
    assert prompt.reasoning.opener == tokens[0]
    text = choice.process_update(Update(choice.request.id, tokens=tokens, num_cached_tokens=0))
    assert ReplyParser(prompt.reasoning, None).push(text, "stop") == [Event("reasoning", "ab"), Event("content", "c")]


def test_results_follow_the_order_of_their_calls_where_the_template_shows_no_ids():
    shown = render(read_shipped("deepseek_v32"), user(), calling("{}", "{}"), result("b", "2"), result("a", "1"))
    assert "<result>1</result>\n<result>2</result>" in shown
