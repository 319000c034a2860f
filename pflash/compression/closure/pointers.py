"""What a request points at: lines, numbered divisions, headings, quoted strings, identifiers and tests."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, pairwise

from pflash.compression.closure.document import Document, Needed
from pflash.compression.closure.line_ranges import FIRST, LAST, LineRequest
from pflash.compression.closure.marks import Division
from pflash.compression.closure.number_words import in_digits
from pflash.compression.closure.numbering import Reference, footnotes, is_short, kind_named, references
from pflash.compression.closure.reading import Reading, reading_of
from pflash.compression.closure.reports import report_at
from pflash.compression.closure.terms import UNSPACED_PAIR
from pflash.compression.closure.uses import EVERYWHERE
from pflash.compression.scoring.words import words_of
from pflash.compression.views.layout import Layout
from pflash.prompt.prompt import Span

Found = Iterator[tuple[Span, str]]

_QUOTED = re.compile(
    r"`([^`\n]{2,300})`|\"([^\"]{2,300})\"|[“„]([^“”]{2,300})[”“]|«([^»]{2,300})»|[「『《]([^」』》]{1,300})[」』》]"
    r"|(?<!\w)['‘]([^\n]{2,300}?)['’](?!\w)"
)
_WORD = re.compile(
    r"(?P<name>[A-Za-z_]\w*(?:-\d\w*)*(?:\[[^\]\s]{1,80}\])?)(?:(?P<mark>[(`])|(?P<qualifies>(?=(?:::|\.)[A-Za-z_])))?",
    re.ASCII,
)
_LOOKS_LIKE_CODE = re.compile(r"_|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]-?\d")
_INSIDE_WORD = re.compile(r"(?<=\w)\w", re.ASCII)
_DEFINED = (
    r"(?:function|method|class|struct|type|constant|variable|macro|funktion|función|fonction|функци\w+|函数|関数|方法)"
)
_ASKS_FOR_USES = re.compile(
    r"(?i)\b(?:call(?:s|ed|ers?)|us(?:e[sd]|ages?)|referenc\w+|aufgerufen|verwendet|llama\w*|usa|appel\w+|utilis\w+"
    r"|вызыва\w+|использу\w+)\b|调用|使用|呼び出"
)
_EDGE = re.compile(rf"\b(?:(?P<first>{FIRST})|{LAST}) (?P<kind>\w+)", re.IGNORECASE)
_LONE_NUMBER = re.compile(r"(?<![\d.,:$€£-])(?<![A-Za-z_])\d{1,3}(?![.,:-]?\d|[%A-Za-z_])")
_LONGEST_GUESS = 4000  # characters
_PHRASE, _LONGEST_REQUEST = 6, 100  # words
_SEPARATORS = {"page": re.compile("\f"), "paragraph": re.compile(r"\n\s*\n")}
_MOST_NAMES, _MOST_NUMBERS = 24, 256  # in one request
_TELLING_WORD = 7  # letters
_LONG_TRACE = 60  # lines
_FEW_PLACES, _MOST_PLACES = 6, 24  # a string that occurs more often points at no place
_LONG_PARAGRAPH = 1200  # characters
_SHARE_OF_TEXT = 0.5  # a heading over more than this is the text's title


def pointed_at(request: str, layouts: Sequence[Layout], sources: Sequence[str]) -> list[Needed]:
    """Each with its whole extent. A layout's source is its file's name or its call's arguments, if it has either."""
    reading = reading_of(layouts)
    document, counted = reading.document, in_digits(request)
    asked = LineRequest(counted)
    found = [
        (each, "named lines" if is_sure else "lines that may be meant")
        for text, (layout, source) in enumerate(zip(layouts, sources, strict=True))
        for span, is_sure in asked.spans(layout, source)
        for each in document.located(text, span)
    ]
    found += [*_numbered(counted, reading), *_headed(request, reading), *_quoted(request, reading)]
    found += [] if found else [*_lone_number(request, reading), *_recited(request, reading)]
    return document.needed([*found, *_named(request, reading), *reading.entries.named_by(request)])


def _lone_number(request: str, reading: Reading) -> Found:
    """As in "What does 7 say?", and in a language whose word for a section is not known here."""
    if is_short(request) and len(numbers := _LONE_NUMBER.findall(request)) == 1:
        spans = [*map(reading.outline.span, reading.outline.named_by(Reference("section", (int(numbers[0]),))))]
        yield from ((span, "may be meant") for span in spans if len(spans) <= 2 and span.size <= _LONGEST_GUESS)


def _recited(request: str, reading: Reading) -> Found:
    """A quotation without its marks."""
    concordance, sentences = reading.concordance, reading.sentences
    terms, found = concordance.terms_of(request).tolist()[:_LONGEST_REQUEST], set[int]()
    for phrase in (terms[at : at + _PHRASE] for at in range(len(terms) - _PHRASE + 1)):
        if min(phrase) >= 0 and len(places := concordance.phrase(phrase)) <= _FEW_PLACES:
            found.update(concordance.sentence_of[places[concordance.words.shapes[places] != UNSPACED_PAIR]].tolist())
    others = [sentence for sentence in sorted(found) if not sentences.is_of(sentence, request)]
    yield from (
        (_extent(sentences.span(each).begin, reading), "has words of the request") for each in others[:_FEW_PLACES]
    )


def _numbered(request: str, reading: Reading) -> Found:
    named = [*references(request), *footnotes(request)]
    for match in _EDGE.finditer(request):
        if kind := kind_named(match["kind"]):
            named.append(Reference(kind, (1 if match["first"] else -1,)))
    document, outline = reading.document, reading.outline
    counted_as = cache(lambda kind: _counted(kind, reading))
    for reference in islice(dict.fromkeys(named), _MOST_NUMBERS):
        number = reference.label[0]
        divisions = outline.last(reference.kind) if number == -1 else outline.named_by(reference)
        spans = [outline.span(division) for division in divisions]
        spans += _pages(number, document) if reference.kind == "page" else []
        if isinstance(number, int) and len(reference.label) == 1:
            numbered = {document.part_at(span.begin) for span in spans if reference.kind != "paragraph"}
            for part, counted in counted_as(reference.kind).items():
                spans += counted[number - (number > 0) :][:1] if part not in numbered else []
        yield from ((span, f"named {reference.kind.replace('bare', 'section')}") for span in spans)


def _pages(number: int | str, document: Document) -> list[Span]:
    """-1 is the last of each document."""
    numbers = [page.number for page in document.pages]
    pairs = enumerate(pairwise([*numbers, 0]))
    return [document.page_span(at) for at, (own, after) in pairs if own == number or (number == -1 and after <= own)]


def _counted(kind: str, reading: Reading) -> dict[int, list[Span]]:
    """By part, the divisions of a kind, for a text that does not number them."""
    document, outline, found = reading.document, reading.outline, dict[int, list[Span]]()
    if kind in ("section", "chapter", "part"):
        for division in (each for each in outline.divisions if each.rank and len(each.run) > 1):
            if (part := document.part_at(document.starts[division.first])) not in found:
                found[part] = [outline.span(each) for each in division.run]
    elif kind in _SEPARATORS:
        for part, (begin, end) in enumerate(pairwise(document.part_starts)):
            if cuts := [match.end() for match in _SEPARATORS[kind].finditer(document.text, begin, end)]:
                found[part] = [Span(*each) for each in pairwise([begin, *cuts, end]) if each[1] > each[0] + 2]
    return found


def _headed(request: str, reading: Reading) -> Found:
    """A heading of one short word must be written as a name, or beside a word such as "section"."""
    asked, folded = f" {' '.join(words_of(request.encode()))} ", request.casefold()
    names_division = any(kind_named(word) or word in ("heading", "under") for word in dict.fromkeys(asked.split()))
    found, lines = list[Division](), request.split("\n")
    for division in reading.outline.divisions:
        title = division.title.strip(' .:-–—*#=_"')
        is_the_request = title.endswith(("?", "？")) and title in lines  # amid the text, it looks like a heading
        if len(title) > 1 and title[:_TELLING_WORD].casefold() in folded and not is_the_request:
            words = words_of(title.encode())
            is_telling = len(words) > 1 or len(title) >= _TELLING_WORD or (title in request[1:] and not title.islower())
            if words and f" {' '.join(words)} " in asked and (is_telling or names_division):
                found.append(division)
    for span in map(reading.outline.span, found[:_MOST_PLACES]):
        if span.size <= _SHARE_OF_TEXT * reading.document.part_around(span.begin).size:
            yield span, "named heading"


def _quoted(request: str, reading: Reading) -> Found:
    """Whatever the case, the line breaks and the kind of quotation marks. An ellipsis joins two quotations."""
    quotes = ("".join(groups) for groups in _QUOTED.findall(request))
    parts = (part.strip().strip(".,") for quote in quotes for part in re.split(r"\.\.\.|…", quote))
    for quote in islice(filter(None, dict.fromkeys(parts)), _MOST_NAMES):
        if quote.removesuffix("()").rpartition(".")[2] not in reading.code.definitions:
            pattern = re.sub(r"(?<=\w)(\s+)(?=\w)|(\s+)|(['‘’\"“”])|\W", _pattern_of, quote)
            for places in _places(f"(?i){pattern}", reading.document):
                yield from ((span, "quoted") for span in _around(places, reading))


def _pattern_of(match: re.Match[str]) -> str:
    """Between two words a line may end, and the next start with a comment's sign."""
    patterns = r"\s+(?:[*#>/]+\s+)?", r"\s*", "['‘’\"“”]"
    return patterns[match.lastindex - 1] if match.lastindex else re.escape(match[0])


def _named(request: str, reading: Reading) -> Found:
    """A test's report or a name's definition. If the text has neither, wherever the name stands."""
    document, code = reading.document, reading.code
    words = {match["name"]: match for match in _WORD.finditer(request)}
    spelled = {name.strip("_").lower(): name for name in code.definitions}  # users forget a capital or an underscore
    for word in [word for word in words if word not in code.definitions and ("_" in word or word[0].isupper())]:
        words.setdefault(spelled.get(word.strip("_").lower(), word), words[word])
    looks_like_code = (name for name, match in words.items() if match["mark"] or _LOOKS_LIKE_CODE.search(match[0]))
    asks_for_uses = _ASKS_FOR_USES.search(request) is not None
    marked = list(islice(looks_like_code, _MOST_NAMES))
    for name in islice((name for name in words if name in code.definitions), 4 * _MOST_NAMES):
        pieces = [piece for piece in code.definitions[name] if piece.kind != "import"]
        pieces = pieces if name in marked else [p for p in pieces[:_MOST_PLACES] if _is_meant(name, p.kind, request)]
        within = [piece for piece in pieces if piece.container and not words.keys().isdisjoint(piece.container.names)]
        for piece in (within or pieces)[:_MOST_PLACES]:
            is_qualifier = any(other in words and other != name for each in piece.members for other in each.names)
            yield document.lines(piece.first, piece.end if is_qualifier else piece.block_end), f"defines {name}"
    for name in (name for name in marked if words[name]["qualifies"] is None):
        defining = {document.part_at(code.span(piece).begin) for piece in code.definitions.get(name, ())}
        for part, places in enumerate(_places(re.escape(name), document)):
            reports = [report for place in places if (report := report_at(document, document.line_at(place.begin)))]
            yield from ((report, f"reports on {name}") for report in reports[:_MOST_PLACES])
            if not reports and (part not in defining or asks_for_uses):
                yield from ((span, f"has {name}") for span in _around(places, reading))


def _is_meant(word: str, kind: str, request: str) -> bool:
    """Whether an ordinary word of the request stands for the definition of that name."""
    if len(word) > 3 and (kind == "function" or not word.islower()) and not EVERYWHERE.fullmatch(word):
        return True
    return re.search(rf"(?i)\b{word} ?{_DEFINED}|{_DEFINED} {word}\b|\.{word}\b|\b{word}\.\w", request) is not None


def _places(pattern: str, document: Document) -> list[list[Span]]:
    """For each part, where it matches, but not inside a longer word."""
    compiled, found = re.compile(pattern), []
    for part in pairwise(document.part_starts):
        spans = (Span(*match.span()) for match in islice(compiled.finditer(document.text, *part), 16 * _MOST_PLACES))
        found.append([span for span in spans if not any(_INSIDE_WORD.match(document.text, edge) for edge in span)])
    return found


def _around(places: list[Span], reading: Reading) -> list[Span]:
    """The extents of a few. Of more, those that head something, or else their sentences."""
    if len(places) > _FEW_PLACES:
        document, sentences, heads = reading.document, reading.sentences, set(reading.outline.firsts)
        heading = [
            place for place in places if (line := document.line_at(place.begin)) in heads or report_at(document, line)
        ]
        if not 0 < len(heading) <= _MOST_PLACES:
            return (
                [sentences.span(sentences.at(place.begin)) for place in places] if len(places) <= _MOST_PLACES else []
            )
        places = heading
    return [Span(_extent(begin, reading).begin, _extent(end - 1, reading).end) for begin, end in places]


def _extent(position: int, reading: Reading) -> Span:
    """The report, function, section or paragraph that a place is in. In a long run of lines, its own."""
    document, text = reading.document, reading.document.text
    line = document.line_at(position)
    if report := report_at(document, line):
        return report
    if piece := reading.code.at(position):
        return reading.code.span(piece)
    if (division := reading.outline.at(line)) and division.first == line:
        span, part = reading.outline.span(division), document.part_around(position)
        if span.size <= (_SHARE_OF_TEXT * part.size if division.is_titled else _LONG_PARAGRAPH):
            return span
    begin = text.rfind("\n\n", max(0, position - _LONG_PARAGRAPH), position)
    end = text.find("\n\n", position, position + _LONG_PARAGRAPH)
    if begin >= 0 and 0 < end - begin <= _LONG_PARAGRAPH:
        return Span(begin + 2, end + 1)
    sentence = reading.sentences.span(reading.sentences.at(position))
    if document.lines(line, line + 1).size > _LONG_PARAGRAPH:
        return sentence
    limit = min(line + _LONG_TRACE, document.line_at(document.part_around(position).end - 1))
    indented = document.lines(line, reading.code.block_end(line, limit))
    return Span(min(indented.begin, sentence.begin), max(indented.end, sentence.end))
