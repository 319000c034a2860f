"""Decides which lines of a log are repetition that the request does not name, and folds them."""

import re
from collections import Counter

import numpy as np

from pflash.compression.material.folds import Fold, is_worth_it, quote
from pflash.compression.material.logs import CLOCK, PASSED, Signs, alarms, has_alarm
from pflash.compression.material.origin import Origin
from pflash.compression.material.patterns import COMMON, Patterns, outlying
from pflash.compression.material.sheet import Sheet, widened
from pflash.compression.material.wording import Wording, is_unspaced, plain
from pflash.prompt.pins import Mask, spans_of
from pflash.prompt.prompt import Span

_CONTEXT = 2  # lines on either side
_MOST_TERMS = 512  # each is a search through the log
_NAMED_PATTERNS, _PATTERN_CHARACTERS = 3, 90
_CLOCK_DIGITS = np.array([-2, -1, 1, 2, 4, 5], np.int64)  # from its first colon
_SECONDS = re.compile(rb"[ (](\d{1,9}(?:\.\d+)?) ?(m?)s(?:ec)?\)? *$")
_TIME_OF_DAY = re.compile(r"\d:\d\d|\d ?(?:[ap]\.?m\b|uhr|h\d|[点時时])|o.clock|noon|midnight")
_OF_ANY_RUN = re.compile(r"(?:tests?|run|runs|running|ok|start|pass|passed)$")


def folds(sheet: Sheet, signs: Signs, log: Mask, wording: Wording, need: str, origin: Origin) -> list[Fold]:
    """`log` has the lines that may be folded."""
    if len(wording.terms) > _MOST_TERMS:
        return []
    passed = signs.passed & log
    passed &= passed.sum() >= COMMON
    alarming = alarms(sheet) & log & ~passed
    between_passes, failing = _around_passes(passed, alarming)
    candidates = np.flatnonzero(log & ~passed & ~failing & ~sheet.blank & (signs.routine | between_passes))
    patterns = Patterns([sheet.lines[line] for line in candidates.tolist()] or [b""])

    def in_sheet(flags: Mask) -> Mask:
        found = sheet.none()
        found[candidates] = flags[: len(candidates)]
        return found

    common = in_sheet(patterns.of_line >= 0)
    # A logger may put its own file and line before every message.
    frames = signs.frames & log & ~passed & (2 * (signs.frames & common).sum() < common.sum() or ~signs.stamped)
    named, is_about_a_line = _named(sheet, wording, common, passed)
    if origin.is_search or (need != "passages" and _TIME_OF_DAY.search(plain(wording.request))):
        common[:] = False
    wants_lines = need == "passages" or (wording.asks_for_rows and not has_alarm(wording.request))
    if passed.any() and wording.asks_for_passes:
        return []
    if wants_lines and (wording.relates([]) or not (is_about_a_line or _asks_for_a_failure(wording))):
        return []

    rare = log & ~common & ~passed & ~sheet.blank
    singular = in_sheet(patterns.singular) | _after_a_pause(sheet, common)
    is_amid = (np.cumsum(common) > 1) & (np.cumsum(common) < common.sum())
    shows_a_failure = (alarming | is_amid & (singular | rare | in_sheet(patterns.odd))).any()
    if need == "work" and origin.role != "tool" and not shows_a_failure:  # "Remove the odd ones" names test_remove
        return []
    if not (is_about_a_line or (shows_a_failure and (wording.speaks_of_trouble or has_alarm(wording.request)))):
        # The routine may itself be the subject, as in "Why is it slow?". Only an agent's runs are for their outcome.
        if origin.role != "tool" and not (shows_a_failure and passed.any()):
            return []
        common &= ~(signs.stamped | signs.levelled)
    few_alarms = alarming & (~common | ((alarming & common).sum() <= 4 * COMMON))
    kept = widened(rare | frames | few_alarms, _CONTEXT, _CONTEXT) | widened(singular, _CONTEXT, _CONTEXT)
    kept |= in_sheet(patterns.odd | patterns.landmarks | patterns.drifting)
    if len(candidates):
        kept |= in_sheet(patterns.sharing_an_id((rare | few_alarms | named)[candidates]))
    foldable = common & ~kept | passed & ~widened(alarming, 1, 1) & ~_slow(sheet, passed)
    foldable &= ~alarming & ~named

    pattern_of_line = np.full(len(sheet), -1)
    pattern_of_line[candidates] = patterns.of_line[: len(candidates)]
    folded = foldable[candidates]
    described = {it: patterns.describe(it, folded) for it in np.unique(pattern_of_line[foldable & common]).tolist()}
    found = []
    for begin, end in spans_of(foldable | sheet.blank & log & ~failing):
        if len(lines := (np.flatnonzero(foldable[begin:end]) + begin).tolist()) > 2:
            own = zip(lines, pattern_of_line[lines].tolist(), strict=True)
            counts = Counter(described[pattern] if pattern >= 0 else _verdict(sheet.lines[at]) for at, pattern in own)
            found.append(Fold(sheet.bytes_of(Span(lines[0], lines[-1] + 1)), _marker(counts)))
    return list(filter(is_worth_it, found))


def _asks_for_a_failure(wording: Wording) -> bool:
    return has_alarm(wording.request) and not _TIME_OF_DAY.search(plain(wording.request))


def _around_passes(passed: Mask, alarming: Mask) -> tuple[Mask, Mask]:
    """The lines between two tests that passed, and those of a failure: all from the pass before it to the next."""
    gaps, total = np.cumsum(passed), passed.sum()
    failing = (np.bincount(gaps[alarming], minlength=total + 1) > 0)[gaps] & ~passed
    is_test_run = 10 * total > np.count_nonzero(gaps * (gaps < total))
    return (gaps > 0) & (gaps < total) & is_test_run, failing & is_test_run


def _named(sheet: Sheet, wording: Wording, common: Mask, passed: Mask) -> tuple[Mask, bool]:
    """The lines with a term of the request, and whether one of those terms is more than chance."""
    lowered = Sheet(plain(sheet.text[1:].decode()).encode()) if not sheet.text.isascii() else sheet
    text, foldable = lowered.text.lower(), common | passed
    found, is_certain = sheet.none(), False
    for term in wording.terms:
        is_word = term.isalpha() and not is_unspaced(term)
        stem = re.escape(term[:5] if is_word else term).encode()
        ending = b"" if is_word and len(term) > 4 else rb"(?![0-9])" if term[-1].isdigit() else rb"(?![a-z])"
        # The stem comes first, for a search that opens with plain letters is many times quicker.
        opening = rb"(?<![0-9]%b)" % stem if term[0].isdigit() else rb"(?<![a-z]%b)" % stem * (len(term) < 5)
        lines = lowered.having(re.compile(stem + opening + ending), text)
        lines &= ~passed if _OF_ANY_RUN.match(term) else True
        hits = (lines & foldable).sum()
        is_slight = is_word and len(term) < 4 and term.upper() not in wording.request
        if hits <= (0.25 if is_slight else 0.9) * foldable.sum():
            found |= lines
            is_certain |= not is_slight and bool(hits or (lines.any() and not is_word))
    return found, is_certain


def _after_a_pause(sheet: Sheet, common: Mask) -> Mask:
    places = np.array([match.start() for match in CLOCK.finditer(sheet.text)], np.int64)
    lines, firsts = np.unique(sheet.feeds.searchsorted(places) - 1, return_index=True)
    digits = sheet.data[places[firsts, None] + _CLOCK_DIGITS].astype(np.int64) - ord("0")
    pauses = np.diff(np.maximum(digits, 0) @ [36000, 3600, 600, 60, 10, 1]) % 86400
    found = sheet.none()
    if len(pauses):
        found[lines[1:]] = (pauses > 10 * max(1, np.quantile(pauses, 0.9))) & (pauses < 86400 - 60)
    return found & common


def _slow(sheet: Sheet, passed: Mask) -> Mask:
    times = {at: it for at in np.flatnonzero(passed).tolist() if (it := _SECONDS.search(sheet.lines[at][-24:]))}
    seconds = np.array([float(it[1]) / (1000 if it[2] else 1) for it in times.values()])
    found = sheet.none()
    if times:
        found[list(times)] = outlying(seconds) & (seconds >= 0.1) | (seconds == seconds.max()) & (seconds > 0.01)
    return found


def _verdict(line: bytes) -> str:
    leading, *trailing = PASSED.match(line).groups(b"")  # type: ignore[union-attr]
    return f"{leading.decode()} *" if leading else "* ..." if trailing[-1] else f"* {b''.join(trailing).decode()}"


def _marker(counts: Counter[str]) -> str:
    shown = counts.most_common(_NAMED_PATTERNS)
    words = [f"{count} lines like {quote(pattern, _PATTERN_CHARACTERS)}" for pattern, count in shown]
    others = counts.total() - sum(count for _, count in shown)
    return ", ".join(words) + f", and {others} of {len(counts) - len(shown)} other common patterns" * (others > 0)
