"""`<tool_call><function=…><parameter=…>…</parameter></function></tool_call>`

Values are not escaped, so a tag ends one only if what follows fits. Models misspell tags, and each such slip costs at
most its own parameter.
"""

import re
from collections.abc import Container
from difflib import SequenceMatcher

from pflash.prompt.chat import as_json
from pflash.prompt.tags import CALL, END_CALL
from pflash.replies.formats.reader import CallReader, Outcome
from pflash.replies.scanner import Sink, Step
from pflash.replies.schemas import Parameters
from pflash.replies.values import ABSENT, typed_value

FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"

# With a part missing or misspelt, or as in HTML: `<parameter=path`, `<parameter name="path">`, `<path>`.
_OPENING = re.compile(
    r"""(?:<?\w+[=:]|<\w+ +(?:name=)?|<parameter|<function|<) *["']?(?P<name>[^\s<>"'=]+)["']?(?: *>|[ =]|$)"""
)
_NO_PARAMETERS = Parameters({})


class XmlCalls(CallReader):
    openers = (CALL, CALL[:-1], FUNCTION)
    closers = (END_FUNCTION, END_CALL)
    _trusts_examples = True  # that a call shown within a value is whole. Trying each anew would take quadratic time
    _is_laid_out = True  # the value being read was opened just as the template does it
    _named_last = "", 0  # the latest tool's name, and where its tag ends

    def begins(self, opener: str) -> Step[bool]:
        return opener == FUNCTION or bool((yield from self._scanner.accept(FUNCTION)))

    def read(self, opener: str) -> Step[Outcome]:
        scanner = self._scanner
        if (name := (yield from self._heading(opener))) is None:
            return "none"
        self._add("call", name)
        self._add("arguments", "{")
        parameters, written, is_tidy = self._tools.get(name, _NO_PARAMETERS), dict[str, object](), True
        while True:
            yield from scanner.skip_space()
            start, tag = scanner.position, (yield from scanner.tag())
            if not tag or _is_ending(tag) or tag.startswith((CALL, FUNCTION)):
                break
            scanner.position = start
            if tag.startswith(PARAMETER) or _named(tag, parameters):
                if not (yield from self._parameter(tag, parameters, written)):
                    return "cut"
            else:
                scanner.position += len(tag.encode())
                is_tidy = False
                if not (yield from self._skip_stray_text()):
                    return "cut"
        if not tag and scanner.truncated:
            return "cut"
        scanner.position = scanner.position if _is_ending(tag) else start
        self._add("arguments", "}")
        return "whole" if is_tidy and _is_ending(tag) else "untidy"

    def close(self) -> Step[None]:
        scanner = self._scanner
        while (yield from scanner.peek(scanner.accept("<", "/"))):
            start, tag = scanner.position, (yield from scanner.tag())
            lacks_slash = tag == CALL and (yield from scanner.peek(scanner.tag())) in ("", CALL)
            if not (_is_ending(tag) or lacks_slash):
                scanner.position = start
                return

    def begun(self) -> str:
        """With its heading spelt properly, so that a grammar can take it up after a slip."""
        name, end = self._named_last
        if end <= (self.body or 0):
            return super().begun()
        return f"{FUNCTION}{name}>\n{self._scanner.data[end:].decode().lstrip()}"

    def _heading(self, opener: str) -> Step[str | None]:
        """The tool's name, unless what follows it shows that the tag was only mentioned."""
        scanner = self._scanner
        scanner.position -= len(opener) * (opener == FUNCTION)
        yield from scanner.skip_space()
        start = scanner.position
        is_sure = opener == CALL and bool((yield from scanner.peek(scanner.take(FUNCTION))))
        if is_sure:
            self.body = start
        found = _OPENING.fullmatch((yield from scanner.tag()).rstrip())
        if not found or not (is_sure or found["name"] in self._tools):
            return None
        name, end = found["name"], scanner.position
        stands_alone = opener == CALL and (yield from scanner.take("\n", "\r"))
        if (yield from scanner.accept(PARAMETER)) or _is_ending(tag := (yield from scanner.tag())):
            is_call = True
        elif tag and not _named(tag, self._tools.get(name, _NO_PARAMETERS)):
            scanner.position = end
            is_call = bool(stands_alone) and (yield from self._skip_stray_text())
        else:
            is_call = bool(tag or stands_alone)
        if is_call:
            self.body, scanner.position, self._named_last = start, end, (name, end)
        return name if is_call else None

    def _skip_stray_text(self) -> Step[bool]:
        """False if the call's tags never resume."""
        marker = yield from self._scanner.until((PARAMETER, END_FUNCTION, END_CALL, CALL, FUNCTION))
        self._scanner.position -= len(marker or "")
        return marker in (PARAMETER, END_FUNCTION, END_CALL)

    def _parameter(self, tag: str, parameters: Parameters, written: dict[str, object]) -> Step[bool]:
        """False if the reply ends within the value."""
        scanner, parts = self._scanner, list[str]()
        key, length = _key_of(tag, parameters)
        scanner.position += length
        self._is_laid_out = bool((yield from scanner.take("\n"))) and tag == f"{PARAMETER}{key}>"
        if key is None:
            return (yield from self._value(len, "", parameters, written))
        declared, heading = parameters.declared(key, written), f"{', ' * bool(written)}{as_json(key)}: "
        if declared.is_free_text:
            written[key] = ABSENT
            self._add("arguments", heading + '"')
            is_whole = yield from self._value(self._add_escaped, key, parameters, written)
            self._add("arguments", '"' * is_whole)
            return is_whole
        is_whole = yield from self._value(parts.append, key, parameters, written)
        if is_whole and (value := typed_value("".join(parts), declared)) is not ABSENT:
            written[key] = value
            self._add("arguments", heading + as_json(value))
        return is_whole

    def _add_escaped(self, text: str) -> None:
        self._add("arguments", as_json(text)[1:-1])

    def _value(
        self, sink: Sink, key: str, parameters: Parameters, written: Container[str], depth: int = 0
    ) -> Step[bool]:
        """`depth` counts the calls that the value itself shows, and has not closed yet."""
        scanner, is_after_example, own_tags = self._scanner, depth > 0, 0

        def is_next(tag: str) -> bool:
            name = _named(tag, parameters)
            return name is not None and name != key and name not in written

        while mark := (yield from scanner.until(("\n<", "<", "\n" + END_PARAMETER[1:]), sink)):
            start = scanner.position = scanner.position - len(mark)
            tag, starts_line = (yield from scanner.tag()), mark[0] == "\n"
            if tag.startswith(FUNCTION) and is_after_example:
                depth += 1
            elif tag.startswith(FUNCTION) and tag.endswith(">") and self._trusts_examples:
                end, held = scanner.position, [scanner.since(start)]
                if (
                    is_whole := (yield from self._value(held.append, key, parameters, written, 1))
                ) or scanner.truncated:
                    sink("".join(held))
                    return is_whole
                scanner.position, self._trusts_examples = end, False
            elif depth:
                depth -= tag == END_FUNCTION
            elif tag.startswith(PARAMETER) and starts_line and is_next(tag):
                scanner.position = start
                return True
            elif (
                _resembles(tag, END_PARAMETER) or tag.startswith(END_PARAMETER[:-3]) or tag in ("</param>", f"</{key}>")
            ):
                after = yield from scanner.peek(scanner.tag())
                is_surely_ours = tag == END_PARAMETER and not own_tags
                opens_another = after.startswith(PARAMETER) or (starts_line and after in ("<parameter>", "<parameter"))
                # XML files have such tags too. One that is unlike ours needs the call to go on without another slip.
                is_doubtful = self._is_laid_out and not (is_surely_ours and starts_line)
                if _is_ending(after):
                    goes_on = not is_doubtful or (yield from scanner.peek(self._ends_call()))
                else:
                    goes_on = is_next(after) and (not is_doubtful or after.startswith(PARAMETER))
                if goes_on or not after or (is_surely_ours and opens_another):
                    return True
                own_tags += (tag[1] != "/") - (own_tags > 0 and tag == END_PARAMETER)
            elif tag == END_FUNCTION and starts_line and (yield from scanner.peek(scanner.tag())) in ("", END_CALL):
                scanner.position = start
                return True
            else:
                own_tags += tag.startswith(PARAMETER[:-1])
            sink(scanner.since(start))
        return False

    def _ends_call(self) -> Step[bool]:
        """Whether the closing tag that is next is the call's own, and none of a file's."""
        first, second = (yield from self._scanner.tag()), (yield from self._scanner.tag())
        return not second or any(_resembles(tag, END_CALL) for tag in (first, second)) or second.startswith(FUNCTION)


def _named(tag: str, parameters: Parameters) -> str | None:
    """The declared parameter that this tag opens, however it is spelt."""
    if tag.startswith(PARAMETER) and tag.endswith(">") and (key := tag[len(PARAMETER) : -1]) in parameters:
        return key
    found = _OPENING.match(tag)
    return found["name"] if found and found["name"] in parameters else None


def _key_of(tag: str, parameters: Parameters) -> tuple[str | None, int]:
    """None if the key cannot be told from the value. With the number of bytes before the value."""
    key, found = _named(tag, parameters), _OPENING.match(tag)
    if found and key == found["name"]:
        return None if tag.endswith(">") and found[0] != tag else key, len(found[0].encode())
    if key is None and tag.endswith(">"):
        key = tag[len(PARAMETER) : -1].strip(" \"'") or None
    return key, len(tag.encode())


def _is_ending(tag: str) -> bool:
    return tag != CALL and (_resembles(tag, END_FUNCTION) or _resembles(tag, END_CALL))


def _resembles(tag: str, proper: str) -> bool:
    """Whether it is that closing tag, give or take a character."""
    is_near = abs(len(tag) - len(proper)) <= 1 and "=" not in tag
    return tag == proper or (is_near and SequenceMatcher(None, tag, proper).ratio() > 0.9)
