"""Finds what the user wrote around pasted material. Spans are bytes of the message."""

import re

from pflash.prompt.prompt import Span

_PASTED_LINE = re.compile(
    rb"""^(?:
        (?:[ ]{4}|[ ]*\t)[ \t]*\S                                     # indented
      | [ ]*(?:
            ```|~~~|\#{1,6}[ ]|[-=*_~]{3,}[ \r]*$                     # fence, heading, rule
          | [{\[|@]|</?[A-Za-z!?]|//|/\*|\$[ ]|>>>[ ]|\#(?:include|define|!|\[)
          | (?:File|Path|Source|Repository|Package):|(?:import|package|func|fn)\b
          | (?:async[ ])?def[ ]\w+[ ]*\(|class[ ]\w+[ ]*[(:]
          | [A-Z][A-Za-z]*(?:[ ][A-Z][A-Za-z]*)?[ ]\d+(?:[:.)\]-]|[ \r]*$)  # record header
        )
      | .*[{};][ \t\r]*$
    )""",
    re.MULTILINE | re.VERBOSE,
)
_PARAGRAPH_BREAK = re.compile(rb"\n(?:[ \t\r]*\n)+")
_USUAL_PARAGRAPH = 4096  # bytes, at most
_QUESTION_MARK = re.compile(r"\?(?!\w)|？".encode())
_SENTENCE_END = re.compile(r"[.!?](?= )|。|！|？".encode())


def asks(text: bytes) -> bool:
    return _QUESTION_MARK.search(text) is not None


def closing_request_start(ending: bytes) -> int:
    """Where the request begins in the end of a long message: at the paragraph, else the line, else the sentence before
    the one, that holds the last question mark or, without one, the last word."""
    marks = [match.start() for match in _QUESTION_MARK.finditer(ending)]
    before = ending[: marks[-1] if marks else -1]
    for boundary, back in ((_PARAGRAPH_BREAK, 1), (re.compile(rb"\n"), 1), (_SENTENCE_END, 2)):
        if starts := [match.end() for match in boundary.finditer(before)][-back:]:
            return starts[0]
    return 0


def edge_paragraphs(text: bytes) -> tuple[Span, Span]:
    """The first paragraph and the last, which are the same if there is only one."""
    if not (first := _PARAGRAPH_BREAK.search(text)):
        return Span(0, len(text)), Span(0, len(text))
    *_, last = [*_PARAGRAPH_BREAK.finditer(text, len(text) - _USUAL_PARAGRAPH)] or _PARAGRAPH_BREAK.finditer(text)
    return Span(0, len(text[: first.start()].rstrip())), Span(last.end(), len(text))


def prose_blocks(text: bytes) -> tuple[Span | None, Span | None]:
    """The head, before the first pasted line, and the tail: a final paragraph that has none."""
    first, last = edge_paragraphs(text)
    pasted = _PASTED_LINE.search(text)
    if pasted is None:
        is_question = text[: first.end].endswith(b"?") and first.size * 9 <= len(text)
        return (first if is_question else None), None
    head = Span(0, len(text[: pasted.start()].rstrip()))
    tail = None if _PASTED_LINE.search(text, last.begin) else last
    return _if_minor(head, text), _if_minor(tail, text)


def _if_minor(block: Span | None, text: bytes) -> Span | None:
    return block if block and 0 < block.size * 2 <= len(text) else None
