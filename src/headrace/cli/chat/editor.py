"""Reads messages at a terminal, with line editing and history. A paste is one message."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

_KEYS = KeyBindings()


@_KEYS.add("enter")
@_KEYS.add("c-j")
def _send_unless_pasted(event: KeyPressEvent) -> None:
    """Some terminals do not mark a paste. Its line breaks then show by the text that has arrived with them."""
    if any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue):
        _break_line(event)
    else:
        event.current_buffer.validate_and_handle()


@_KEYS.add("escape", "enter")
def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def typed_messages() -> Iterator[str]:
    print("Alt-Enter adds a line, /clear forgets the conversation, and Ctrl-D leaves.", file=sys.stderr)
    session: PromptSession[str] = PromptSession("> ", key_bindings=_KEYS, output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt()
        except EOFError:
            return
