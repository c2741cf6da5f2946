"""`headrace chat`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.cli.chat.conversation import ChatModel, Conversation
from headrace.cli.options import add_flags, given_options
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.sampling_params import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TEMPERATURE = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help=f"a hub name or a folder (default: {DEFAULT_MODEL}); with --url, a served name"
    )
    parser.add_argument("--url", help="talk to this server, such as http://127.0.0.1:8000, and load no model")
    parser.add_argument("--api-key", help="the server's key (default: $VLLM_API_KEY)")
    parser.add_argument("--model-name", help="the served name (default: the server's first)")
    parser.add_argument("--prompt", "--quick", help="answer this and exit")
    parser.add_argument("--system-prompt", help="the conversation's system message")
    parser.add_argument(
        "--temperature",
        type=float,
        help=f"default: the server's or the checkpoint's, or {DEFAULT_TEMPERATURE} if a checkpoint gives none",
    )
    parser.add_argument("--max-tokens", type=int, help="longest answer (default: the rest of the context)")
    add_flags(parser, "engine options", EngineConfig)


def run(args: argparse.Namespace) -> None:
    SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens)  # checked before the model loads
    with _open_model(args) as model:
        conversation = Conversation(model, system_prompt=args.system_prompt, max_tokens=args.max_tokens)
        if args.prompt is None:
            _converse(conversation)
        else:
            conversation.answer(args.prompt)


@contextmanager
def _open_model(args: argparse.Namespace) -> Iterator[ChatModel]:
    """The imports are here so that `--help` waits for none, and `--url` not for the engine's."""
    options = given_options(args, EngineConfig)
    name = options.pop("model", None)
    if args.url is not None:
        from headrace.cli.chat.remote import RemoteModel

        if options:
            raise UserError(f"with --url, the server decides {', '.join(options)}")
        yield RemoteModel(args.url, name=args.model_name or name, api_key=args.api_key, temperature=args.temperature)
        return
    if args.api_key or args.model_name:
        raise UserError("--api-key and --model-name need --url")

    from headrace.cli.chat.local import LocalModel
    from headrace.llm import LLM

    options.setdefault("seed", None)  # Unlike a script, a chat should not repeat itself.
    with LLM(name or DEFAULT_MODEL, **options) as llm:
        temperature = args.temperature
        if temperature is None:
            temperature = llm.engine.checkpoint.generation.get("temperature", DEFAULT_TEMPERATURE)
        yield LocalModel(llm, temperature)


def _converse(conversation: Conversation) -> None:
    """Answer each message. Ctrl-C during an answer ends only that answer."""
    for message in _messages():
        try:
            if message.strip() == "/clear":
                conversation.clear()
            elif message.strip():
                conversation.answer(message.rstrip())
        except KeyboardInterrupt:
            print()
        except UserError as error:
            print(f"headrace: {error}", file=sys.stderr)


def _messages() -> Iterator[str]:
    """What is typed at a terminal, or else each line of the input."""
    if not sys.stdin.isatty():
        return iter(sys.stdin)

    from headrace.cli.chat.editor import typed_messages

    return typed_messages()
