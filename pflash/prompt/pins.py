"""Which tokens may be dropped. The rest is pinned: system text, tools, role markers, images and short messages."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pflash.config.settings import Settings
from pflash.prompt.prompt import MessageSpan, Prompt, Span

Mask = NDArray[np.bool_]  # one flag per token

_SOURCE_TAG = re.compile(rb"<source(?:\s[^<>]*)?>|(</source>)")


def source_bodies(text: bytes) -> list[Span]:
    """What stands inside <source> tags. Instructions often mention the tag without closing it."""
    bodies, opened = [], None
    for tag in _SOURCE_TAG.finditer(text):
        if tag[1] and opened and opened < tag.start():
            bodies.append(Span(opened, tag.start()))
        opened = None if tag[1] else tag.end()
    return bodies


def droppable_messages(prompt: Prompt, settings: Settings, last_resort: bool = False) -> list[MessageSpan]:
    """Of a system message, only the sources are droppable."""

    def is_droppable(span: MessageSpan) -> bool:
        if span.role == "system":
            return bool(source_bodies(prompt.text_of(span.content)))
        if span.role == "tool" or last_resort:
            return True
        return span.role != "developer" and prompt.text_tokens(span.content) > settings.skeleton_tokens

    return [span for span in prompt.rendering.spans if is_droppable(span)]


def droppable_spans(prompt: Prompt, span: MessageSpan) -> list[Span]:
    """The tokens of a droppable message that are not pinned."""
    if span.role != "system":
        return prompt.text_spans(span.content)
    spans = []
    for body in source_bodies(prompt.text_of(span.content)):
        begin, end = np.searchsorted(prompt.offsets, np.add(body, span.content.begin)).tolist()
        spans.append(Span(begin, end - int(prompt.offsets[end] > span.content.begin + body.end)))
    return spans


def pinned_tokens(prompt: Prompt, droppable: Iterable[MessageSpan], also_pinned: Iterable[Span] = ()) -> Mask:
    pinned = np.ones(len(prompt), np.bool_)
    for span in droppable:
        for begin, end in droppable_spans(prompt, span):
            pinned[begin:end] = False
    return with_pins(pinned, also_pinned)


def with_pins(pinned: Mask, spans: Iterable[Span]) -> Mask:
    pinned = pinned.copy()
    for begin, end in spans:
        pinned[begin:end] = True
    return pinned


def spans_of(flags: Mask) -> list[Span]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return [Span(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]
