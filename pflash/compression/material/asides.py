"""Finds what a user may have typed between two pastes that nothing else sets apart."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from pflash.compression.material.sheet import Numbers, Sheet, among
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Span

_LONGEST, _MOST_BYTES, _MOST_IF_COMMON = 400, 700, 200  # bytes of one aside, and of all
_SHORT_LINE = 100  # bytes; wrapped text has no longer ones
_STOPS = tuple(stop.encode() for stop in ".!:。！：।")
_ADDRESSES = re.compile(
    rb"[?]|:\s*$|\b(?:i|me|my|we|us|our|your?|please|answers?|questions?|reply|respon[ds]e?|task|below|above|following"
    rb"|here|these|attached|pasted?|provided|given|texts?|documents?|files?|context|use|note|assume|ignore|keep|write"
    rb"|only|always|never|not|must|should)\b|n't\b",
    re.I,
)
_SPEAKER, _FEWEST_TURNS = re.compile(rb"[^:\n]{1,40}: "), 4  # a label that recurs makes a transcript
_NEARBY = 4000  # bytes
_PARAGRAPH = re.compile(rb"(?:[^\r\n]+(?:\r?\n)?)+(?:\r?\n)*")
_DEFINITION = re.compile(rb"(?m)^(?:def|class|function|func|fn) \w+ ?[(:{]")
_DOCSTRING = re.compile(rb'"""')
_NO_ASIDE = re.compile(r"""[\s\d"'“«„「(\[<>#|*+=`~/@_-]|.*[=_{}]|\w+\.\d|[A-Z][A-Z ]{9}|(?:def|class|if|for) .*:$""")


def is_impersonal(paragraph: bytes) -> bool:
    """English that speaks neither of the two who talk, nor of a task or a text."""
    return b" the " in paragraph and not _ADDRESSES.search(paragraph)


def likely_typed(text: bytes, guessed: Span) -> Iterator[Span]:
    """Those paragraphs of the user's supposed words that are not a speaker's turn, code, or long and impersonal."""
    for paragraph in _PARAGRAPH.finditer(text, *guessed):
        label, begin = _SPEAKER.match(paragraph[0]), paragraph.start()
        is_spoken = label and text.count(label[0], max(0, begin - _NEARBY), begin + _NEARBY) >= _FEWEST_TURNS
        is_plain = len(paragraph[0]) <= _SHORT_LINE or not is_impersonal(paragraph[0])
        if is_plain and not is_spoken and not _DEFINITION.search(paragraph[0]):
            yield Span(*paragraph.span())


def asides(sheet: Sheet, begins: Numbers, ends: Numbers) -> Mask:
    """Of the paragraphs with those lines: lone, plain lines. Those at the likeliest seams come first."""
    sizes = sheet.feeds[ends] - sheet.feeds[begins]
    is_lone = (ends - begins == 1) & (sheet.indents[begins] == 0) & (sizes <= _LONGEST)
    is_lone[:1], is_lone[-1:] = False, False
    # What follows the seam is the start of a text: a title, a heading or a comment.
    is_title = (sheet.sizes[begins] < _SHORT_LINE) & (ends - begins <= 3) & ~among(sheet.endings[ends - 1], b'.!?:",;')
    opens_text = (
        is_title | among(sheet.openings[begins], b"#/") | sheet.matching(_DOCSTRING, sheet.openings == 34)[begins]
    )
    ranked, lone = [], {at: sheet.lines[begins[at]].rstrip() for at in np.flatnonzero(is_lone).tolist()}
    speakers = Counter(label[0] for line in lone.values() if (label := _SPEAKER.match(line)))
    for at, line in lone.items():
        text = line.decode(errors="ignore")
        is_sentence = line.endswith(_STOPS)
        if len(text) < 5 or _NO_ASIDE.match(text) or (text.isascii() and " " not in text):
            continue
        if (label := _SPEAKER.match(line)) and speakers[label[0]] >= _FEWEST_TURNS:
            continue
        is_under_title = ends[at - 1] - begins[at - 1] == 1 and is_title[at - 1] and is_title[at + 1]
        if len(line) > _SHORT_LINE and (is_under_title or is_impersonal(line)):  # a short article among others
            continue
        if is_sentence or text[0].islower() or not text[0].isascii():
            is_before_text = opens_text[at + 1] and not sheet.lines[begins[at + 1]].rstrip().endswith(_STOPS)
            ranked.append((not is_before_text, not is_sentence, len(line), at))
    order = np.array([at for *_, at in sorted(ranked)], np.int64)
    found = np.zeros(len(begins), np.bool_)
    totals, is_elsewhere = np.cumsum(sizes[order]), np.array([row[0] for row in sorted(ranked)], np.bool_)
    is_common = sizes[order].sum() > _MOST_BYTES  # as the lines of a dialogue are
    found[order[totals <= np.where(is_elsewhere & is_common, _MOST_IF_COMMON, _MOST_BYTES)]] = True
    return found
