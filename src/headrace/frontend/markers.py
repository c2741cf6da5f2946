"""Keeps the markers that a message spells out, such as <|im_start|>, from becoming the model's tokens.

A mark is put inside each one before the template runs. The prompt is then cut at the marks, and its
pieces are tokenised apart. A message without a marker gets no cut, and so its usual tokens.
"""

import itertools
import re
import uuid
from bisect import bisect_right

import tokenizers
from tokenizers import AddedToken, models

from headrace.errors import PromptTooLongError
from headrace.frontend.tool_formats import FORMATS
from headrace.messages import MISTRAL_THINK_TAGS, THINK_TAGS
from headrace.tokenizer import Tokenizer

# Nobody can guess these, and they never leave. Digits survive a template's `tojson` and `upper`.
_CUT = str(uuid.uuid4().int)
_FIELD_END = str(uuid.uuid4().int)  # becomes a cut if what follows the field completes a marker

_NAMES_A_ROLE = re.compile(r"system|developer|user|assistant|observation", re.IGNORECASE)
_LOOKS_LIKE_MARKUP = re.compile(r"\W.*\w.*\W")
_WITHIN_A_REPLY = " ".join([THINK_TAGS.start, THINK_TAGS.end, *(each.markup for each in FORMATS.values())])
_ALSO_WITHIN_A_REPLY = (MISTRAL_THINK_TAGS.start, MISTRAL_THINK_TAGS.end, "<|python_tag|>")


def turn_markers(tokenizer: Tokenizer, template: str) -> list[AddedToken]:
    """The special tokens, and the other added tokens that the template puts around a turn."""
    named = set(tokenizer.special_tokens_map.values())

    def is_marker(token: AddedToken) -> bool:
        text = token.content.strip()
        if token.special or token.content in named:
            return True
        if not _LOOKS_LIKE_MARKUP.fullmatch(text) or text in _WITHIN_A_REPLY:
            return False
        # A template may build a role's marker from the role's name.
        return text in template or bool(_NAMES_A_ROLE.search(text))

    return list(filter(is_marker, tokenizer.added_tokens.values()))


def outside_a_reply(markers: list[AddedToken]) -> list[AddedToken]:
    """These markers, less the tags of reasoning and of calls, which an assistant's content may hold as tokens."""

    def is_within(text: str) -> bool:
        return text in _WITHIN_A_REPLY or text in _ALSO_WITHIN_A_REPLY

    return [token for token in markers if not is_within(token.content.strip())]


class MarkerEscaper:
    def __init__(self, tokenizer: Tokenizer, markers: list[AddedToken], max_model_len: int) -> None:
        self._max_model_len = max_model_len
        markers = [token for token in markers if len(token.content.strip()) > 1]
        texts = [token.content.strip() for token in markers]
        self._beginnings = {text[:length] for text in texts for length in range(1, len(text))}
        self._longest = max(map(len, texts), default=0)
        self._first_characters = {text[0] for text in texts}
        self._is_normalized = tokenizer.backend.normalizer is not None and any(t.normalized for t in markers)
        # A tokenizer that knows only the markers finds them just as the model's would, and much faster.
        self._finder = tokenizers.Tokenizer(models.WordLevel({"": 0}, unk_token=""))
        self._finder.normalizer = tokenizer.backend.normalizer
        self._finder.add_tokens([AddedToken(token.content, normalized=token.normalized) for token in markers])

    def escape(self, text: str) -> str:
        """One field of a message, with marks in its markers."""
        if not self._may_hold_marker(text):
            return text
        # Cutting a marker can uncover another that overlapped it.
        while spans := self._find(text):
            cuts = [start + len(text[start:end].rstrip()) - 1 for start, end in spans]
            text = _CUT.join(_cut_at(text, cuts))
        words = text.rstrip()
        if any(words[-length:] in self._beginnings for length in range(1, self._longest)):
            return words + _FIELD_END + text[len(words) :]
        return text

    def split(self, prompt: str) -> list[str]:
        """A rendered prompt without its marks, in the pieces that must be tokenised apart."""
        self._check_count(prompt.count(_CUT))
        return [part for piece in prompt.split(_CUT) for part in self._split_at_field_ends(piece)]

    def _split_at_field_ends(self, piece: str) -> list[str]:
        fields = piece.split(_FIELD_END)
        if len(fields) == 1:
            return fields
        text = "".join(fields)
        field_ends = list(itertools.accumulate(map(len, fields)))
        cuts = []
        for start, end in self._find(text):
            next_end = field_ends[bisect_right(field_ends, start)]
            if next_end < end:
                cuts.append(next_end)
        return _cut_at(text, cuts)

    def _may_hold_marker(self, text: str) -> bool:
        return self._is_normalized or any(first in text for first in self._first_characters)

    def _find(self, text: str) -> list[tuple[int, int]]:
        if not self._may_hold_marker(text):
            return []
        (encoding,) = self._finder.encode_batch([text])
        self._check_count(len(encoding) // 2)  # Listing very many would hold the GIL.
        spans = (span for token, span in zip(encoding.ids, encoding.offsets) if token)
        return [(start, end) for start, end in spans if len(text[start:end].strip()) > 1]

    def _check_count(self, num_markers: int) -> None:
        if num_markers > self._max_model_len:
            raise PromptTooLongError.because("a prompt with so many markers cannot fit", self._max_model_len)


def _cut_at(text: str, cuts: list[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
