"""Decides whether a question names rows of a table, and which."""

import re
from collections import defaultdict

import numpy as np

from pflash.compression.material.folds import Fold, is_worth_it, quote
from pflash.compression.material.sheet import Numbers, latest
from pflash.compression.material.tables import Table
from pflash.compression.material.wording import Wording, is_unspaced, plain, words_of
from pflash.prompt.pins import Mask, spans_of
from pflash.prompt.prompt import Span

_LONGEST_QUESTION = 60  # words; a longer request says more than a list of words can follow
_LONGEST_NAME = 6  # words
_STEM = 4  # letters
_FEW_ROWS = 3
_DITTO = {"", "ditto", "idem", "same", "as above", "same as above"}
_ID = re.compile(r"[^\W\d] ?\d")
_JOINING = re.compile(r" (?:and|or|nor|with|und|oder|sowie|et|ou|y|o|e|en|и|или) |[和与與及或跟とや와과]")
_LISTING = re.compile(r"(?<!\d)[,/&+、]|[,/&+、](?!\d)")
_CAPITALISES_NOUNS = re.compile(r" (?:der|die|das|den|dem|des|ist|hat|welche\w?|wie) ")
_SENTENCE_OPENING = re.compile(r"(?:^|[.?!:\n])[\s¿]*(\w+)")


class Index:
    """Cells as plain words, with the rows that hold each."""

    def __init__(self, text: bytes, table: Table) -> None:
        self.texts = [text[slice(*row)].decode() for row in table.rows]
        self.rows = list(map(table.cells, self.texts))
        self.columns: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self.spelling: dict[str, str] = {}
        cleaned: dict[str, str] = {}
        for row, cells in enumerate(self.rows):
            for column, cell in cells:
                if (value := cleaned.get(cell)) is None:
                    value = cleaned[cell] = " ".join(words_of(plain(cell)))
                    self.spelling[value] = cell.strip()
                self.columns[column][value].append(row)

    def rows_with(self, pattern: re.Pattern[str]) -> set[int]:
        cells = (cell for values in self.columns.values() for cell in values.items())
        return {row for value, rows in cells if pattern.search(value) for row in rows}


def folds(text: bytes, table: Table, wording: Wording) -> list[Fold]:
    """No fold unless the question names rows, and nothing suggests that it needs the others."""
    words = wording.phrase.split()
    if not wording.asks_for_a_value or len(words) > _LONGEST_QUESTION:
        return []
    if b"rowspan" in text[table.rows[0].begin : table.rows[-1].end].lower():  # a cell belongs to several rows
        return []
    index = Index(text, table)
    if _are_fields(index):
        return []
    heads = {word for column in index.columns for word in words_of(plain(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)))}
    names = _names(index, wording, heads)
    if not names or wording.relates([*names, *(it for it in heads if is_unspaced(it))]):
        return []
    if _names_more(wording, names, heads) or _is_discussed(text, table, wording, names):
        return []
    if (matching := _matching(index, wording, names, heads)) is None:
        return []
    filled = np.array([sum(bool(cell.strip()) for _, cell in cells) for cells in index.rows])
    kept = 2 * filled <= np.median(filled)  # out of shape, or the heading of a group
    if _heads_a_group(index, matching, kept):
        return []
    for column in set(names.values()):
        matching = _with_namesakes(index, matching, index.columns[column])
    kept[[0, 1, 2, -1, *_with_references(index, matching)]] = True  # units and weights stand under the header
    kept[_dittoed(index, kept)] = True
    marker = "rows that do not name " + " or ".join(quote(index.spelling.get(name, name), 40) for name in [*names][:4])
    runs = [(Span(table.rows[begin].begin, table.rows[end - 1].end), end - begin) for begin, end in spans_of(~kept)]
    return list(filter(is_worth_it, (Fold(span, f"{count} {marker}") for span, count in runs)))


def _are_fields(index: Index) -> bool:
    """Keys that recur, each with a value. A record then takes several rows, as an event of a calendar does."""
    return len(index.columns) == 2 and 2 * len(next(iter(index.columns.values()))) <= len(index.rows)


def _heads_a_group(index: Index, rows: set[int], is_heading: Mask) -> bool:
    """Whether the rows under one of them are its parts, as those of "Travel" in a budget are."""
    indents = np.array([len(text) - len(text.lstrip(" \xa0|")) for text in index.texts])
    has_parts = np.append((np.diff(indents) > 0) & ~is_heading[1:], False)
    return bool((is_heading | has_parts)[list(rows)].any())


def _names(index: Index, wording: Wording, heads: set[str]) -> dict[str, str]:
    """The values that the question gives, with their columns. A common word or small number may be chance."""
    words = wording.phrase.split()
    found: dict[str, str] = {}
    phrases = {" ".join(words[at : at + size]): at for at in range(len(words)) for size in range(1, _LONGEST_NAME + 1)}
    proper = _proper_words(wording)
    for column, values in index.columns.items():
        stems = {word[:_STEM] for word in words_of(plain(column))}
        for value in values:
            if value in heads or not value:
                continue
            if is_unspaced(value):
                is_name = len(value) > 1 and value in wording.phrase
            elif value not in phrases:
                if (first := value.partition(" ")[0]) in proper and len(first) >= _STEM and first.isalpha():
                    found.setdefault(first, column)
                continue
            else:
                at = phrases[value]
                is_labelled = any(word[:_STEM] in stems for word in words[max(0, at - 2) : at])
                if value.isdigit():
                    is_name = is_labelled or (len(value) >= 4 and len(values) == sum(map(len, values.values())))
                else:
                    is_spelt_as_name = not index.spelling[value].islower() and len(values) > 4 and len(value) > 3
                    is_name = is_labelled or is_spelt_as_name or value in proper or not value.replace(" ", "").isalpha()
            if is_name:
                found[value] = column
    return {name: column for name, column in found.items() if name not in heads}


def _proper_words(wording: Wording) -> set[str]:
    """Those that a capital inside a sentence, a digit or quotes mark as a name."""
    inner = _SENTENCE_OPENING.sub(lambda opening: " " + opening[1][0].lower() + opening[1][1:], wording.request)
    quoted = " ".join(re.findall(r'["“„«`]([^"“”»`]{1,80})["“”»`]', inner))
    marked = [word for word in words_of(inner) if word != "I" and (word != word.lower() or re.search(r"\d", word))]
    return set(words_of(plain(" ".join([*marked, quoted]))))


def _names_more(wording: Wording, names: dict[str, str], heads: set[str]) -> bool:
    """Whether it names something else, which the table may spell in another way."""
    phrase = Wording(_LISTING.sub(" and ", wording.request)).phrase
    for name in sorted(names, key=len, reverse=True):
        phrase = re.sub(name if is_unspaced(name) else rf"(?<= ){name.replace(' ', ' (?:and )?')}(?= )", " # ", phrase)
    stems = {head[:_STEM] for head in heads}
    strangers = {word for word in _proper_words(wording) & set(phrase.split()) if word[:_STEM] not in stems}
    if any(not word.isalpha() for word in strangers) or (strangers and not _CAPITALISES_NOUNS.search(phrase)):
        return True
    for joint in _JOINING.finditer(phrase):
        sides = [*phrase[: joint.start()].split()[-1:], *phrase[joint.end() :].split()[:1]]
        if sides != ["#", "#"] and not all(side[:_STEM] in stems for side in sides):
            return True
    return False


def _is_discussed(text: bytes, table: Table, wording: Wording, names: dict[str, str]) -> bool:
    """Text beside the table may say that a name goes by another, or join it to another table."""
    beside = plain((text[: table.rows[0].begin] + text[table.rows[-1].end :]).decode())
    for line in filter(str.strip, plain(wording.request).splitlines()):
        beside = beside.replace(line.strip(), "", 1)
    return any(re.search(r"(?<![a-z0-9])" + r"\W{1,3}".join(name.split()) + r"(?![a-z0-9])", beside) for name in names)


def _matching(index: Index, wording: Wording, names: dict[str, str], heads: set[str]) -> set[int] | None:
    """More than is certain: any row with the stem of a name's word or of another word of the question, or with some
    of a name's letters, as "AMZN" has.

    None if there is no telling.
    """
    patterns = []
    for name in names:
        worded = [word for word in name.split() if word.isalpha()]
        if len(worded) < len(name.split()):
            patterns.append(r"(?<!\d)0*" + " ?0*".join(re.findall(r"\d+|[^\d ]+", name)) + r"(?!\d)")
        else:
            patterns += [word[: 2 if is_unspaced(word) else _STEM] for word in worded[:1]]
            patterns += [_cut_short(word) for word in worded[:1] if len(word) > _STEM]
            patterns += [name.replace(" ", ""), rf"^{' ?'.join(word[0] for word in worded)}$"][: 1 + (len(worded) > 1)]
    found = index.rows_with(re.compile("|".join(patterns)))
    others = set(wording.phrase.split()) - {word for name in names for word in name.split()}
    if len(found) <= _FEW_ROWS:  # the row may only lead to others: "Who lives in Ann's town?"
        stems = {word[:_STEM] for word in others}
        asked = [it for it in index.columns if any(word[:_STEM] in stems for word in words_of(plain(it)))]
        if not asked and wording.asks_for_rows and any(len(word) > _STEM or is_unspaced(word) for word in others):
            return None
        cells = (cell for column in asked for cell in index.columns[column].items())
        found |= {row for value, rows in cells if value and found.intersection(rows) for row in rows}
    for word in others - heads:
        rows = index.rows_with(re.compile(rf"\b{word[: _STEM + 1]}")) if len(word) >= _STEM else set()
        found |= rows if 2 * len(rows) < len(index.rows) else set()
    for column in set(names.values()):  # a cell that is left empty may mean the one above it
        for row in sorted(row for value in _DITTO for row in index.columns[column].get(value, ())):
            found |= {row} if row - 1 in found else set()
    return found


def _cut_short(word: str) -> str:
    """Each letter is taken if it is there, so that the pattern never backtracks."""
    return rf"\b(?=\w{{3}}){word[0]}" + "".join(f"(?:{letter}|(?!{letter}))" for letter in word[1:]) + r"\b"


def _dittoed(index: Index, kept: Mask) -> Numbers:
    """For each cell of those rows that is left empty, the row above that last filled its column."""
    found = np.zeros(len(kept), np.bool_)
    for values in index.columns.values():
        if empty := [row for value in _DITTO for row in values.get(value, ())]:
            is_filled = np.ones(len(kept), np.bool_)
            is_filled[empty] = False
            found[latest(is_filled)[kept & ~is_filled]] = True
    return np.flatnonzero(found)


def _with_namesakes(index: Index, rows: set[int], column: dict[str, list[int]]) -> set[int]:
    """With the rows of each id in their text or in a note under them, as in "merged into T-104"."""
    found, pending = set(rows), list(rows)
    ids = {value: holders for value, holders in column.items() if _ID.search(value)}
    while ids and pending:
        row = pending.pop()
        has_note = row + 1 < len(index.rows) and not index.rows[row + 1]
        words = words_of(plain("".join(index.texts[row : row + 1 + has_note])))
        for phrase in (" ".join(words[at : at + size]) for size in (1, 2, 3) for at in range(len(words))):
            pending += (new := set(ids.pop(phrase, ())) - found)
            found |= new
    return found


def _with_references(index: Index, rows: set[int]) -> set[int]:
    """With the rows that they refer to, however far, and with those that refer to them."""
    onward: dict[int, list[int]] = defaultdict(list)
    back: dict[int, list[int]] = defaultdict(list)
    keys = [it for it in index.columns.values() if 10 * len(it) >= 9 * len(index.rows)][:3]
    for values in index.columns.values():
        for key in (key for key in keys if key is not values):
            is_reference = 2 * sum(value in key for value in values if value) >= len(values) - ("" in values)
            for value, holders in values.items():
                for target in _targets(value, key, is_reference):
                    for holder in holders:
                        onward[holder].append(target)
                        back[target].append(holder)
    return _reached(rows, onward) | _reached(rows, back)


def _targets(value: str, key: dict[str, list[int]], is_reference: bool) -> list[int]:
    """A number alone refers to a row only in a column of such numbers."""
    if value in key or " " not in value:
        return key.get(value, [])[:4] if value and (is_reference or not value.isdigit()) else []
    words = value.split()
    if not any(map(str.isalpha, words)):
        return []
    phrases = (" ".join(words[at : at + size]) for size in (1, 2, 3) for at in range(len(words) - size + 1))
    return [row for phrase in phrases for row in key.get(phrase, [])[:4]]


def _reached(rows: set[int], links: dict[int, list[int]]) -> set[int]:
    found, pending = set(rows), list(rows)
    while pending:
        new = set(links.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
