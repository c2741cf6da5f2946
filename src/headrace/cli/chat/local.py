"""A chat with a model in this process."""

from collections.abc import Generator
from contextlib import closing

import msgspec

from headrace.cli.chat.conversation import Messages, Piece
from headrace.frontend.renderer import Renderer
from headrace.frontend.reply import ReplyParser
from headrace.llm import LLM


class LocalModel:
    def __init__(self, llm: LLM, temperature: float) -> None:
        self.max_model_len = llm.engine.max_model_len
        self._llm = llm
        self._renderer = Renderer(llm.engine.checkpoint, self.max_model_len)
        self._params = msgspec.structs.replace(llm.get_default_sampling_params(), temperature=temperature)

    def count_tokens(self, messages: Messages) -> int:
        return len(self._renderer.chat_prompt(messages).token_ids)

    def stream(self, messages: Messages, max_tokens: int) -> Generator[Piece, None, None]:
        params = msgspec.structs.replace(self._params, max_tokens=max_tokens)
        parser = None
        with closing(self._llm.stream_chat_steps(messages, params, for_parser=True)) as steps:
            for choice, text in steps:
                parser = parser or ReplyParser(choice.reasoning, tools=None)
                events = parser.push(text, choice.finish_reason)
                yield Piece(
                    text="".join(event.text for event in events if event.kind == "content"),
                    num_tokens=len(choice.token_ids),
                    finish_reason=choice.finish_reason,
                    reasoning="".join(event.text for event in events if event.kind == "reasoning"),
                )
