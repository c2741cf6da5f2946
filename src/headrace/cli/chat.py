"""`headrace chat`."""

import argparse
import sys
from contextlib import closing, suppress
from typing import Any

import msgspec

import headrace  # Its `LLM` loads on first use, so `--help` does not wait for it.
from headrace.cli.options import add_flags, given_options
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.sampling_params import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEMPERATURE = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--prompt", help="answer this and exit")
    parser.add_argument("--system-prompt", help="the conversation's system message")
    parser.add_argument(
        "--temperature", type=float, help=f"default: the checkpoint's, or {DEFAULT_TEMPERATURE} if it gives none"
    )
    parser.add_argument("--max-tokens", type=int, help="longest answer (default: the rest of the context)")
    add_flags(parser, "engine options", EngineConfig)


def run(args: argparse.Namespace) -> None:
    asked = SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens)  # checked before the model loads
    options = given_options(args, EngineConfig)
    options.setdefault("seed", None)  # Unlike a script, a chat should not repeat itself.
    with headrace.LLM(**options) as llm:
        conversation = _Conversation(llm, _sampling_params(llm, asked), args.system_prompt)
        if args.prompt is None:
            _converse(conversation)
        else:
            conversation.answer(args.prompt)


def _sampling_params(llm: "headrace.LLM", asked: SamplingParams) -> SamplingParams:
    """The checkpoint's settings, under the flags'."""
    temperature = asked.temperature
    if temperature is None:
        temperature = llm.engine.checkpoint.generation.get("temperature", DEFAULT_TEMPERATURE)
    defaults = llm.get_default_sampling_params()
    return msgspec.structs.replace(defaults, temperature=temperature, max_tokens=asked.max_tokens)


class _Conversation:
    def __init__(self, llm: "headrace.LLM", params: SamplingParams, system_prompt: str | None) -> None:
        self._llm = llm
        self._params = params
        self._history: list[dict[str, Any]] = []
        if system_prompt:
            self._history.append({"role": "system", "content": system_prompt})

    def answer(self, question: str) -> None:
        """Print the answer as it comes. A turn that is interrupted or refused is forgotten."""
        messages = [*self._history, {"role": "user", "content": question}]
        pieces = []
        with closing(self._llm.stream_chat(messages, self._params)) as stream:
            for text in stream:
                print(text, end="", flush=True)
                pieces.append(text)
        print()
        self._history = [*messages, {"role": "assistant", "content": "".join(pieces)}]


def _converse(conversation: _Conversation) -> None:
    """Answer each line of the input. Ctrl-C during an answer ends only that answer."""
    with suppress(ImportError):
        import readline  # noqa: F401  Gives `input` line editing and history.
    prompt = "> " if sys.stdin.isatty() else ""
    while True:
        try:
            question = input(prompt).strip()
        except EOFError:
            return
        try:
            if question:
                conversation.answer(question)
        except KeyboardInterrupt:
            print()
        except UserError as error:
            print(f"headrace: {error}", file=sys.stderr)
