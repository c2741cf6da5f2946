"""Reads one tool call in any format, and gives out its name and arguments as they arrive.

A missing tag is mended where the next one shows what was meant. Any other fault raises `Malformed`. The closing
brace of the arguments is written last, so those of a malformed call are never valid JSON.
"""

import re
from collections.abc import Callable

from headrace.frontend.scanner import Malformed, Parsing, Scanner, Sink
from headrace.frontend.tool_arguments import CONTAINERS, JsonWriter, TextValue
from headrace.frontend.tool_formats import MISTRAL_ID_MARKER, Tags
from headrace.frontend.tool_json import QUOTES, for_each_member, read_members, read_string, read_value, read_whole
from headrace.frontend.tool_schemas import UNKNOWN_PARAMETERS, Types
from headrace.frontend.tools import NAME_CHARACTER, Tools

_NAME = re.compile(NAME_CHARACTER + "*")
_KEY = re.compile(r'[^<>"\n]*')
_AROUND_KIMI_NAME = re.compile(r"^functions\.|:[0-9]+$")
_WORD_OF_MARKUP = re.compile(r"```|\S+")
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


class CallReader:
    """`begin` is given the tool's name just before the first value, and returns the sink for the arguments.

    A call that `is_marked` follows its format's opener. Any other must name one of the tools.
    """

    def __init__(self, scanner: Scanner, tools: Tools, begin: Callable[[str], Sink], *, is_marked: bool) -> None:
        self.has_begun = False
        self._scanner = scanner
        self._tools = tools
        self._format = tools.format
        self._begin = begin
        self._is_marked = is_marked
        self._name = ""
        self._types = UNKNOWN_PARAMETERS
        self._sink: Sink = self._begin_with
        self._writer = JsonWriter(lambda piece: self._sink(piece))
        # For a call that is all JSON.
        self._keys: set[str] = set()
        self._unread_arguments: str | None = "{}"  # None if they have been read in place

    def read_json(self) -> Parsing[None]:
        """Read a call that is one JSON object, with a name and arguments."""
        yield from self._scanner.expect("{")
        yield from for_each_member(self._scanner, self._read_member)
        is_other_object = len(self._keys) > 1 and self._keys.isdisjoint(_ARGUMENT_KEYS)
        if not self._name or is_other_object:
            raise Malformed
        if self._unread_arguments is not None:
            yield from self._read_arguments_in(self._unread_arguments)
        self._writer.write("}")

    def read_named(self) -> Parsing[None]:
        """Read a call that has its name in the format's markup, and then tagged arguments or a JSON object."""
        scanner = self._scanner
        yield from self._read_lead()
        if (yield from scanner.take_word("{")):
            yield from read_members(scanner, self._writer, self._types)
            yield from self._read_end(has_all_arguments=True)
        else:
            self._writer.hold("{")
            if not self._format.tags or not (yield from self._read_tagged_arguments(self._format.tags)):
                yield from self._read_end(has_all_arguments=False)
        self._writer.write("}")

    def read_arguments(self, name: str, ends: tuple[str, ...]) -> Parsing[None]:
        """Read a call whose name is known. Its JSON object must be followed by one of `ends`, or by nothing."""
        scanner = self._scanner
        self._set_name(name)
        has_object = yield from scanner.take_word("{")
        if has_object:
            yield from read_members(scanner, self._writer, self._types)
        else:
            self._writer.hold("{")
        yield from scanner.run()
        if (yield from scanner.peek()):
            if not (yield from scanner.sees(*ends)):
                raise Malformed
        elif scanner.is_cut_short and not has_object:
            raise Malformed
        self._writer.write("}")

    def _begin_with(self, piece: str) -> None:
        self.has_begun = True
        self._sink = self._begin(self._name)
        self._sink(piece)

    def _set_name(self, name: str) -> None:
        if not name or self._name or not (self._is_marked or name in self._tools.schemas):
            raise Malformed
        self._name = name
        self._types = self._tools.types.get(name, UNKNOWN_PARAMETERS)

    def _read_member(self, key: str) -> Parsing[None]:
        scanner = self._scanner
        has_arguments = not self._keys.isdisjoint(_ARGUMENT_KEYS)
        self._keys.add(key)
        if key == "name":
            self._set_name((yield from read_string(scanner)))
        elif key not in _CALL_KEYS and (has_arguments or not self._is_marked):
            raise Malformed  # It is an answer in JSON, or an argument that a stray brace has shut out.
        elif key not in _ARGUMENT_KEYS:
            yield from read_whole(scanner)
        elif has_arguments:
            raise Malformed
        elif self._name and (yield from scanner.take_word("{")):
            self._unread_arguments = None
            yield from read_members(scanner, self._writer, self._types)
        else:
            yield from scanner.run()
            is_in_string = yield from scanner.sees(*QUOTES)
            self._unread_arguments = yield from (read_string if is_in_string else read_whole)(scanner)

    def _read_arguments_in(self, text: str) -> Parsing[None]:
        """Read arguments that came before the name, or inside a string."""
        scanner = Scanner()
        scanner.add("{}" if text.strip() in ("", "null") else text, ended=True)
        yield from scanner.expect("{")
        yield from read_members(scanner, self._writer, self._types)
        yield from scanner.run()
        if (yield from scanner.peek()):
            raise Malformed

    def _read_lead(self) -> Parsing[None]:
        scanner = self._scanner
        before_name, after_name = self._format.lead.split("%s")
        for word in before_name.split():
            yield from scanner.expect(word)
        yield from scanner.run()
        name = yield from scanner.run(_NAME)
        if self._format.id_style == "kimi":
            name = _AROUND_KIMI_NAME.sub("", name)
        elif self._format.id_style == "mistral" and (yield from scanner.take(MISTRAL_ID_MARKER)):
            yield from scanner.run(_NAME)
        self._set_name(name)
        for word in _WORD_OF_MARKUP.findall(after_name):
            yield from scanner.take_word(word)

    def _read_end(self, has_all_arguments: bool) -> Parsing[None]:
        """Check that the call ends here: at its own closing markup, at the next call's, or with the reply."""
        scanner = self._scanner
        tool_format = self._format
        if (yield from scanner.take_word(tool_format.tail.strip(), tool_format.closer)):
            return
        if (yield from scanner.sees(*tool_format.openers, tool_format.inner_opener, *tool_format.wrapper)):
            return
        if has_all_arguments and not tool_format.closer:
            return
        is_known = self.has_begun or self._name in self._tools.schemas
        if (yield from scanner.peek()) or not is_known or (scanner.is_cut_short and not has_all_arguments):
            raise Malformed

    def _read_tagged_arguments(self, tags: Tags) -> Parsing[bool]:
        """Returns whether the last value, which lacked its closer, was ended by the end of the call."""
        scanner = self._scanner
        is_first = True
        while (yield from scanner.take_word(tags.key_opener)):
            key = (yield from scanner.run(_KEY)).strip()
            yield from scanner.expect(tags.key_closer)
            is_quoted = yield from self._read_value_opener(tags)
            self._writer.key(key, is_first)
            is_first = False
            if (yield from self._read_tagged_value(tags, self._types.of(key), is_quoted)):
                return True
        return False

    def _read_value_opener(self, tags: Tags) -> Parsing[bool]:
        """Returns whether the opener says that the value is a string."""
        opener = tags.value_opener.strip()
        is_quoted = False
        if tags.marks_strings:
            found = yield from self._scanner.expect(opener % "true", opener % "false", ">")
            is_quoted = found == opener % "true"
        elif opener:
            yield from self._scanner.expect(opener)
        yield from self._scanner.take(tags.padding)
        return is_quoted

    def _read_tagged_value(self, tags: Tags, types: Types, is_quoted: bool) -> Parsing[bool]:
        """Returns whether the call has ended too."""
        first_character = yield from self._scanner.peek()
        if CONTAINERS.get(first_character) in types and "string" not in types:
            yield from read_value(self._scanner, self._writer)
            yield from self._scanner.take_word(tags.value_closer)
            return False
        value = TextValue(self._writer, types, is_quoted=is_quoted, first_character=first_character)
        has_call_ended = yield from self._read_to_end_of_value(tags, value.add)
        value.close()
        return has_call_ended

    def _read_to_end_of_value(self, tags: Tags, sink: Sink) -> Parsing[bool]:
        """Returns whether the call has ended too."""
        scanner = self._scanner
        call_end = self._format.tail.strip() or self._format.closer
        ends = [tags.padding + tags.value_closer, tags.value_closer]
        for mending in (tags.key_opener, call_end):
            ends += [tags.padding + tags.gap + mending, tags.gap + mending, mending]
        while marker := (yield from scanner.until(tuple(ends), sink)):
            if marker.endswith(tags.value_closer):
                return False
            if marker.endswith(tags.key_opener):
                scanner.put_back(tags.key_opener)
                return False
            # A value may mention the call's closing tag. That ends the call only if no more of the value follows.
            following = [(yield from scanner.run())]
            if call_end != self._format.closer:
                following += [(yield from scanner.take(self._format.closer)), (yield from scanner.run())]
            if (yield from scanner.sees(self._format.opener, *self._format.wrapper)):
                return True
            if not (yield from scanner.peek()) and not scanner.is_cut_short:
                return True
            text = marker + "".join(following)
            if (yield from scanner.sees(tags.value_closer)):
                text = text.removesuffix(tags.padding)
            sink(text)
        raise Malformed
