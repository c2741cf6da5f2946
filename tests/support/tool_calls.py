"""Tool calls as each family's own chat template writes them, and a reader that joins the parser's events."""

import json

from headrace.frontend.reply import ReplyParser
from headrace.frontend.tool_formats import FORMATS
from headrace.frontend.tools import Tools
from headrace.messages import Reasoning

MAY_REASON = Reasoning(opener=None, is_open=False)
BROKEN = "arguments that are not JSON"


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def _tagged(pattern, arguments):
    values = [(key, value if isinstance(value, str) else dump(value), value) for key, value in arguments.items()]
    return "".join(pattern.format(key, text, dump(isinstance(value, str))) for key, text, value in values)


def _write_one(family, name, arguments, number):
    begin, separator, end = (f"<｜tool▁{each}｜>" for each in ("call▁begin", "sep", "call▁end"))
    whole = dump({"name": name, "arguments": arguments})
    coder = _tagged("<parameter={}>\n{}\n</parameter>\n", arguments)
    glm45 = _tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", arguments)
    glm47 = _tagged("<arg_key>{}</arg_key><arg_value>{}</arg_value>", arguments)
    dsml = _tagged('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n', arguments)
    minimax = _tagged('<parameter name="{}">{}</parameter>\n', arguments)
    kimi = f"functions.{name}:{number}<|tool_call_argument_begin|>{dump(arguments)}"
    return {
        "llama3_json": dump({"name": name, "parameters": arguments}),
        "hermes": f"<tool_call>\n{whole}\n</tool_call>",
        "granite": whole,
        "mistral": whole,
        "mistral_v11": f"[TOOL_CALLS]{name}[ARGS]{dump(arguments)}",
        "kimi_k2": f"<|tool_call_begin|>{kimi}<|tool_call_end|>",
        "qwen3_coder": f"<tool_call>\n<function={name}>\n{coder}</function>\n</tool_call>",
        "glm45": f"<tool_call>{name}\n{glm45}</tool_call>",
        "glm47": f"<tool_call>{name}{glm47}</tool_call>",
        "deepseek_v3": f"{begin}function{separator}{name}\n```json\n{dump(arguments)}\n```{end}",
        "deepseek_v31": f"{begin}{name}{separator}{dump(arguments)}{end}",
        "deepseek_v32": f'<｜DSML｜invoke name="{name}">\n{dsml}</｜DSML｜invoke>',
        "minimax_m2": f'<invoke name="{name}">\n{minimax}</invoke>',
    }[family]


def write(family, calls):
    written = [_write_one(family, name, arguments, number) for number, (name, arguments) in enumerate(calls)]
    deepseek = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
    separator, whole = {
        "llama3_json": ("; ", "%s"),
        "granite": (", ", "<|tool_call|>[%s]"),
        "mistral": (", ", "[TOOL_CALLS][%s]"),
        "mistral_v11": ("", "%s"),
        "glm47": ("", "%s"),
        "kimi_k2": ("", "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>"),
        "deepseek_v3": ("\n", deepseek),
        "deepseek_v31": ("", deepseek),
        "deepseek_v32": ("\n", "<｜DSML｜function_calls>\n%s\n</｜DSML｜function_calls>"),
        "minimax_m2": ("\n", "<minimax:tool_call>\n%s\n</minimax:tool_call>"),
    }.get(family, ("\n", "%s"))
    return whole % separator.join(written)


def events_of(family, tools, pieces, ending="stop", reasoning=MAY_REASON):
    parser = ReplyParser(reasoning, Tools(tools, FORMATS[family]))
    return [event for piece in pieces for event in parser.push(piece)] + parser.push("", ending)


def join(events):
    """The reasoning, the content, and each call's name and arguments."""
    texts = {"reasoning": "", "content": ""}
    calls = []
    for event in events:
        if event.kind == "call":
            calls.append([event.text, ""])
        elif event.kind == "arguments":
            calls[-1][1] += event.text
        else:
            texts[event.kind] += event.text
    return texts["reasoning"], texts["content"], [(name, _loaded(arguments)) for name, arguments in calls]


def _loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return BROKEN
