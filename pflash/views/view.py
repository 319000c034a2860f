"""A view says which bytes of each message are served. The served chat, and its tokens, are derived from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from pflash.prompt.chat import Chat
from pflash.prompt.prompt import Prompt, Span, Turn


@dataclass(frozen=True)
class View:
    kept: Mapping[int, tuple[Span, ...]]  # by message, in bytes of its text; a message that is not listed is whole

    @classmethod
    def of(cls, chat: Chat, prompt: Prompt, droppable: Iterable[Turn], kept_tokens: list[Span]) -> "View":
        kept_bytes = [prompt.byte_span(span) for span in kept_tokens]
        kept = {}
        for turn in droppable:
            text = chat.messages[turn.message].text.encode()
            first, last = turn.content
            shift = turn.message_offset - first
            inside = [
                Span(max(begin, first) + shift, min(end, last) + shift)
                for begin, end in kept_bytes
                if begin < last and end > first
            ]
            kept[turn.message] = _whole_characters(
                text, [Span(0, first + shift), *inside, Span(last + shift, len(text))]
            )
        return cls(kept)

    def apply(self, chat: Chat, paragraph_join: bool) -> Chat:
        messages = list(chat.messages)
        for index, spans in self.kept.items():
            messages[index] = messages[index].with_text(_join(messages[index].text.encode(), spans, paragraph_join))
        return replace(chat, messages=tuple(messages))


def _whole_characters(text: bytes, spans: list[Span]) -> tuple[Span, ...]:
    """Widens spans that end inside a character, and joins those that then touch."""
    merged: list[Span] = []
    for begin, end in spans:
        if begin == end:
            continue
        while text[begin] & 0xC0 == 0x80:
            begin -= 1
        while end < len(text) and text[end] & 0xC0 == 0x80:
            end += 1
        merged.append(Span(merged.pop().begin if merged and begin <= merged[-1].end else begin, end))
    return tuple(merged)


def _join(text: bytes, spans: tuple[Span, ...], paragraph_join: bool) -> str:
    joined = bytearray()
    previous_end = 0
    for begin, end in spans:
        piece = text[begin:end]
        if joined and paragraph_join:
            seam = bytes(joined[-2:]), piece[:2]
            newlines = sum(map(len, seam)) - len(seam[0].rstrip(b"\n")) - len(seam[1].lstrip(b"\n"))
            joined += b"\n" * max(0, 2 - newlines)
        elif joined and not (joined[-1:].isspace() or piece[:1].isspace()):
            # Two words must not grow together, so one byte of the whitespace at the gap's edges stays.
            joined += next(
                (edge for edge in (text[previous_end : previous_end + 1], text[begin - 1 : begin]) if edge.isspace()),
                b"",
            )
        joined += piece
        previous_end = end
    return joined.decode()
