"""How texts number their divisions, and how they refer to them: "section 3.2(b)", "§ 4", "第三条", "[^1]"."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

Label = tuple[int | str, ...]  # 3.2(b) is (3, 2, "b")

# A reference finds a division of its own kind, or else one that has only a number.
_KINDS = {
    "section": r"§§?|(?:sub-?)?(?:sections?|clauses?)|sect?\.?|secci[oó]n(?:es)?|se[cç]+[aã]o|sezion[ei]|ziff\.|mục"
    r"|abschnitte?[sn]?|ziffern?|klausel|cl[aá]usulas?|clausol[ae]|apartados?|sectie|avsnitt|afsnit|sekcj\w+|раздел\w*"
    r"|розділ\w*|bölüm\w*|القسم|البند|धारा|अनुभाग|bagian|paragra(?:ph|f)en",
    "article": r"articles?|arts?\.|artikel[sn]?|art[ií]culos?|artigos?|articol[oi]|artykuł\w*|стать\w+|статт\w+|ст\."
    r"|madde\w*|المادة|अनुच्छेद|điều|pasal|άρθρο|článek|סעיף|มาตรา",
    "chapter": r"chapters?|chap\.|ch\.|kapitel[sn]?|cap[ií]tulos?|chapitres?|capitol[oi]|hoofdstuk|rozdzia\w+"
    r"|lessons?|lektion|leçon|lecci[oó]n|lezione|урок\w*|глав[аыеу]|الفصل|अध्याय|chương|bab",
    "part": r"parts?|teil|partes?|partie|част[ьи]|deel|część|title|titre|t[ií]tulo|book|act|scene",
    "step": r"steps?|schritte?[sn]?|pasos?|[ée]tapes?|etapas?|pass[oi]s?|stap|krok\w*|шаг\w*|adım|الخطوة|चरण|bước",
    "item": r"items?|points?|rules?|questions?|requirements?|no\.|nr\.|punkt\w*|puntos?|regel|règle|regla|пункт\w*|п\."
    r"|exercises?|problems?|aufgaben?|exercices?|ejercicios?",
    "paragraph": r"paragraphs?|para\.?|¶|absatz|abs\.|p[aá]rrafos?|paragraphes?|alin[ée]a|par[aá]grafos?|абзац\w*",
    "appendix": r"appendix|annex[eo]?|exhibits?|schedules?|attachment|anhang|anlage|anexos?|ap[eéê]ndice|allegato"
    r"|приложени\w",
    "table": r"tables?|tab\.|tabellen?|tablas?|tableau|tabel[al]?|tabella|таблиц\w|cuadro",
    "figure": r"figures?|fig\.|abbildung|abb\.|figura|рисун\w+|рис\.|listing|example",
    "note": r"(?:foot|end)?notes?|fu(?:ß|ss)note|anmerkung|notas?|сноск\w|примечани\w",
    "page": r"pages?|pp?\.|seiten?|p[aá]ginas?|страниц\w|стр\.|stron\w|slides?|folie",
}
_UNSPACED_KINDS = {"条條조": "article", "章장": "chapter", "节節절セ섹": "section", "款项項항": "item", "步": "step"}
_UNSPACED_KINDS |= {"部编編": "part", "页頁": "page", "段": "paragraph", "表표": "table", "图図圖": "figure"}
_UNSPACED_KINDS |= {"注註": "note", "附付別": "appendix", "ス手단": "step", "ペ페": "page"}
_HAN_DIGITS = dict(zip("〇零一二两三四五六七八九", (0, 0, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9), strict=True))
_HAN_UNITS = {"十": 10, "百": 100, "千": 1000}
_ROMAN = {"i": 1, "v": 5, "x": 10, "l": 50, "c": 100}
SPELLED = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen".split()  # noqa: SIM905
_LONGEST_RANGE = 200
_LONGEST_LIST = 32
_SHORT_REQUEST = 60  # characters

HAN_NUMBER = f"[{''.join(_HAN_DIGITS)}{''.join(_HAN_UNITS)}]{{1,8}}"
DECIMAL = r"\d{1,4}(?:\.\d{1,3}){0,5}"
ROMAN = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})"
_NUMBER = (
    rf"(?:{DECIMAL}(?:[a-z](?![a-z]))?(?!\d)|(?:{ROMAN}|[A-Z](?:\.\d{{1,3}}){{0,3}}"
    rf"|(?i:{'|'.join(SPELLED)}))(?![\w'’]))"
    r"(?: ?\((?:[a-z]{1,4}|\d{1,2})\)){0,3}"
)
_KIND = "|".join(f"(?P<{kind}>{words})" for kind, words in _KINDS.items())
_KIND_WORD = re.compile(_KIND)
_TO = r"\s?[-–~]\s?|\s(?:to|through|bis|à|al?|até|по|до)\s"
_AND = r",?\s(?:and|or|&|und|oder|y|o|et|ou|e|и|или|en)\s|,\s?"
_BEFORE_NUMBER = (
    r"[\w§¶-]{1,12}\.?\s*(?:\d|[A-Z]{1,7}\b|[OoTtFfSsEeNn][nwhoiel][eoruvxgn])"  # spares most words the list
)
_UNSPACED = (
    rf"(?:第|제)\s?(?P<counted>{HAN_NUMBER}|{DECIMAL})\s?(?P<after>[{''.join(_UNSPACED_KINDS)}])"
    rf"|(?P<before>[表표图図圖注註]|步骤|步驟|ステップ|セクション|섹션|手順|단계|附录|附件|付録|別紙)\s?"
    rf"(?P<listed>{HAN_NUMBER}|{DECIMAL}|[A-Z])"
    rf"|(?<![\d.])(?P<bare>{DECIMAL})\s?(?P<unit>[条條章节節項页頁조장절]|ページ|페이지|단계)"
)
NAMED = re.compile(
    rf"(?<![^\W\u2e80-\ud7af])(?={_BEFORE_NUMBER})(?i:{_KIND})\s{{0,40}}(?P<number>{_NUMBER})|{_UNSPACED}"
)
_MORE = re.compile(rf"(?:(?P<to>{_TO})|{_AND})\s{{0,40}}(?:(?P<number>{_NUMBER})|\((?P<letter>[a-z])\))")
_UNSPACED_RANGE = re.compile(
    rf"第\s?({HAN_NUMBER}|\d{{1,4}})\s?[条條章]?(?:[至到~〜-]|から)第?({HAN_NUMBER}|\d{{1,4}})\s?([条條章节節步页])"
)
_NUMBER_FIRST = re.compile(rf"\b(?P<number>{DECIMAL})(?:st|nd|rd|th|\.|-?[еяй]|[ºª°e])\s(?i:{_KIND})(?!\w)")
FOOTNOTE = r"\[(?:\^?\d{1,3}|[\^#][\w-]{1,30})\]|<sup>\w{1,3}</sup>|[¹²³⁰⁴-⁹]{1,3}|[†‡]{1,2}|※\d{0,2}"
_FOOTNOTE = re.compile(rf"{FOOTNOTE}|(?<=\])\[[\w -]{{1,30}}\]|\*(?<=[\w.,%)]\*)(?![\w*])")
_BARE = re.compile(r"(?<![\w.$€£])(\d{1,2}(?=\.\d|\([a-z])(?:\.\d{1,2}){0,4}(?:\([a-z]{1,4}\))*)(?![\w%]|\.\d)")
_NUMERAL = re.compile(rf"\d{{1,4}}(?:\.\d{{1,3}})?|[A-Z](?<!\w.)[IVXLC]{{0,6}}(?:\.\d{{1,3}})?\b|{HAN_NUMBER}")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")


class Reference(NamedTuple):
    kind: str  # "bare" for a number such as 3.2 with no word before it
    label: Label


def references(text: str) -> Iterator[Reference]:
    for match in NAMED.finditer(text):
        yield from _listed(*named(match), match)
    for match in _UNSPACED_RANGE.finditer(text):
        first, last = label_of(match[1]), label_of(match[2])
        yield from (Reference(_unspaced_kind(match[3]), each) for each in (first, *_between(first, last)))
    yield from (Reference(_kind(match), label_of(match["number"])) for match in _NUMBER_FIRST.finditer(text))
    for match in _BARE.finditer(text):
        yield from _listed("bare", label_of(match[1]), match)


def _listed(kind: str, label: Label, match: re.Match[str]) -> Iterator[Reference]:
    """With those that follow it, as in "3.1 to 3.4, and 5" and "2(b) and (c)"."""
    yield Reference(kind, label)
    for _ in range(_LONGEST_LIST):
        if not (more := _MORE.match(match.string, match.end())):
            return
        match, previous = more, label
        label = label_of(more["number"]) if more["number"] else (*label[:-1], more["letter"])
        yield from (Reference(kind, each) for each in (_between(previous, label) if more["to"] else [label]))


def is_short(request: str) -> bool:
    """So short that a number in it may point at something, though no word that is known here says at what."""
    return len(request) <= _SHORT_REQUEST


def footnotes(text: str) -> Iterator[Reference]:
    """A second star in a sentence makes the first one emphasis."""
    marks = _FOOTNOTE.findall(text)
    return (Reference("footnote", footnote_label(mark)) for mark in marks if mark != "*" or text.count("*") == 1)


def numerals(text: str) -> Iterator[Label]:
    """The first two parts of whatever may be a label. This is much quicker than `references`."""
    return (label_of(numeral) for numeral in _NUMERAL.findall(text))


def named(match: re.Match[str]) -> Reference:
    """Of a match of `NAMED`."""
    if match["number"]:
        return Reference(_kind(match), label_of(match["number"]))
    word = match["after"] or match["before"] or match["unit"]
    return Reference(_unspaced_kind(word), label_of(match["counted"] or match["listed"] or match["bare"]))


def footnote_label(mark: str) -> Label:
    name = re.sub(r"</?sup>|^\.\. |[][^#:]|※(?=\d)", "", mark.translate(_SUPERSCRIPTS))
    return (int(name) if name.isdecimal() else name.lower(),)


@lru_cache(maxsize=4096)
def kind_named(word: str) -> str | None:
    match = _KIND_WORD.fullmatch(word.lower())
    return match.lastgroup if match else None


def may_name_kind(word: str) -> bool:
    return bool(kind_named(word) or (len(word) <= 4 and kind_named(f"{word}.")))


@lru_cache(maxsize=4096)
def label_of(number: str) -> Label:
    head, *rest = re.findall(r"\d+|[^\W\d]+", number)
    return (_value(head), *(int(part) if part.isdecimal() else part.lower() for part in rest))


def _value(numeral: str) -> int | str:
    if numeral.isdecimal():
        return int(numeral)
    if numeral.lower() in SPELLED:
        return SPELLED.index(numeral.lower()) + 1
    if numeral not in ("C", "L") and re.fullmatch(ROMAN, numeral):
        values = [_ROMAN[letter] for letter in numeral.lower()]
        return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
    if not re.fullmatch(HAN_NUMBER, numeral):
        return numeral.lower()
    total = digits = 0
    for sign in numeral:
        unit = _HAN_UNITS.get(sign)
        total, digits = (total + (digits or 1) * unit, 0) if unit else (total, 10 * digits + _HAN_DIGITS[sign])
    return total + digits


def _between(first: Label, last: Label) -> list[Label]:
    """Without the first."""
    begin, end = first[-1], last[-1]
    if first[:-1] == last[:-1] and isinstance(begin, int) and isinstance(end, int) and end - begin <= _LONGEST_RANGE:
        return [(*first[:-1], number) for number in range(begin + 1, end + 1)] or [last]
    return [last]


def _kind(match: re.Match[str]) -> str:
    return next(kind for kind in _KINDS if match[kind])


def _unspaced_kind(word: str) -> str:
    return next(kind for signs, kind in _UNSPACED_KINDS.items() if word[0] in signs)
