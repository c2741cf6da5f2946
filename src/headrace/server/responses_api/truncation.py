"""`truncation: "auto"`: drops the oldest turns of a conversation that does not fit the context."""

from bisect import bisect_left
from itertools import takewhile

import msgspec

from headrace.errors import PromptTooLongError
from headrace.server.model import ServedModel
from headrace.server.protocol import ChatBody
from headrace.server.sending import Json

_PROMPT_SHARE = 7 / 8  # of the context. A prompt that filled it would leave the reply one token.


def fit_to_context(model: ServedModel, chat: ChatBody) -> None:
    """Drop as few whole turns as will do. The instructions, the tools and the user's last message stay.

    Only if those alone are too long does the prompt lose its first tokens.
    """
    context = model.input_processor.max_model_len
    limit = int(context * _PROMPT_SHARE)
    if chat.output_limit is not None:
        limit = context - chat.output_limit
    chat.truncate_prompt_tokens = min(max(limit, 1), context)  # An output's limit that cannot be met is refused later.
    messages = chat.messages
    starts = _possible_starts(messages)

    def fits(start: int) -> bool:
        try:
            prompt = model.chat_prompt(msgspec.structs.replace(chat, messages=_kept_from(messages, start)))
        except PromptTooLongError:
            return False
        return len(prompt.token_ids) <= limit

    if len(starts) > 1 and not fits(starts[0]):
        index = bisect_left(starts, True, lo=1, hi=len(starts) - 1, key=fits)
        chat.messages = _kept_from(messages, starts[index])


def _possible_starts(messages: list[Json]) -> list[int]:
    """Where the kept turns may begin: at any message of the user, or at a reply that follows the last of those."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    after_last = range(max(questions, default=0) + 1, len(messages))
    replies = [index for index in after_last if messages[index]["role"] == "assistant"]
    return sorted({0, *questions, *replies})


def _kept_from(messages: list[Json], start: int) -> list[Json]:
    dropped = messages[:start]
    kept = list(takewhile(lambda message: message["role"] == "system", dropped))
    if messages[start]["role"] == "assistant":  # It and the calls that follow are for the user's last message.
        kept += [message for message in dropped if message["role"] == "user"][-1:]
    return kept + messages[start:]
