"""E-mails. Only its header says who wrote one and when, and any reply may overturn it without repeating a word."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pflash.compression.closure.document import Document
from pflash.compression.closure.links import Link, Rank
from pflash.prompt.prompt import Span

_SENDER = re.compile(
    r"\n[> *]{0,8}(?:(?:From|Von|De|Da|Van|Od|От|发件人|差出人|보낸 사람) ?[:：]"
    r"|(?P<quotes>(?:On|Am|Le|El) [^\n]{0,60}\d[^\n]{0,120}(?:wrote|schrieb [^\n]{1,80}|a écrit |escribió):\n))"
)
_FIELD = re.compile(r"[> *]{0,8}[^\W\d][\w -]{0,24}[:：]")
_SUBJECT = re.compile(r"(?im)^[> *]*(?:Subject|Betreff|Objet|Asunto|Assunto|Oggetto|Тема|主题|件名|제목) ?[:：](.*)")
_NOT_OF_THE_SUBJECT = re.compile(r"\b\w{2,4} ?[:：]|\[[^\]]*\]|\W")  # such as "Re:" and a list's tag
_MOST_FIELDS = 12  # on either side of the sender's


class Mail(NamedTuple):
    header: Span
    whole: Span
    subject: str


class Mails:
    def __init__(self, document: Document) -> None:
        headers, self._mails = list(_headers(document)), list[Mail]()
        self._threads: dict[str, list[Span]] = defaultdict(list)
        for at, header in enumerate(headers):
            part = document.part_around(header.begin)
            end = min([part.end, *(following.begin for following in headers[at + 1 : at + 2])])
            if stated := _SUBJECT.search(document.text, *header):
                subject = _NOT_OF_THE_SUBJECT.sub("", stated[1]).casefold()
            else:  # it is quoted by the one before, or goes on from it
                subject = self._mails[-1].subject if self._mails else ""
            self._mails.append(Mail(header, Span(header.begin, end), subject))
            self._threads[subject].append(self._mails[-1].whole)

    def headers(self, kept: Span) -> Iterator[Link]:
        return (Link(mail.header, "mail header", rank=Rank.SHOWN) for mail in self._overlapping(kept))

    def threads(self, evidence: Iterable[Span]) -> Iterator[Link]:
        for subject in dict.fromkeys(mail.subject for span in evidence for mail in self._overlapping(span)):
            if len(thread := self._threads[subject]) > 1:
                yield from (Link(whole, "same thread", rank=Rank.SHOWN) for whole in thread)

    def _overlapping(self, span: Span) -> list[Mail]:
        first = bisect_right(self._mails, span.begin, key=lambda mail: mail.whole.end)
        return self._mails[first : bisect_left(self._mails, span.end, key=lambda mail: mail.whole.begin)]


def _headers(document: Document) -> Iterator[Span]:
    done = 0  # lines
    for match in _SENDER.finditer("\n" + document.text):
        first = line = document.line_at(match.start())
        end = line + 1
        if line < done:
            continue
        if not match["quotes"]:
            while first > max(done, line - _MOST_FIELDS) and _FIELD.match(document.line(first - 1)):
                first -= 1
            while end < line + _MOST_FIELDS and _FIELD.match(document.line(end)):
                end += 1
        if match["quotes"] or end - first > 1:
            done = end
            yield document.lines(first, end)
