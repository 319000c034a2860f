"""Chooses the rows whose attention scores the prompt. Spans are drafter tokens."""

import re
from dataclasses import dataclass

from pflash.config.settings import Settings
from pflash.prompt.prompt import Prompt, Span, Turn
from pflash.scoring.prose import edge_paragraphs, prose_blocks

_SHORTEST_BLOCK = 16  # tokens
_LINE_START = re.compile(rb"\n+")
_SENTENCE_START = re.compile(rb"[.!?](?= )|" + "。".encode())


@dataclass(frozen=True)
class QueryWindow:
    rows: Span
    weight: float
    lead_in: int = 0  # how many tokens before the rows a drafter that reads them apart must see


@dataclass(frozen=True)
class Query:
    windows: tuple[QueryWindow, ...]  # the first is the main window
    pins: tuple[Span, ...]
    open_suffix: bool  # whether the tokens after the main window are keys too


def find_query(prompt: Prompt, settings: Settings) -> Query:
    last_token = Span(len(prompt) - 1, len(prompt))
    questions = [turn for turn in prompt.rendering.turns if turn.role == "user"]
    if not questions:
        return Query((QueryWindow(last_token, 1, min(settings.query_tokens, last_token.begin)),), (), False)

    latest = questions[-1]
    head, tail = _prose_windows(prompt, latest, settings)
    endings = tail or [_turn_ending(prompt, latest, settings)]
    windows = [QueryWindow(rows, 1) for rows in (endings[-1], *endings[:-1], *head)]
    is_answered = latest != prompt.rendering.turns[-1]
    from_last_token = settings.query_parser == "arbitrary_tail"
    if from_last_token:
        lead_in = min(settings.query_tokens, last_token.begin) if is_answered else last_token.begin - endings[-1].begin
        windows.insert(0, QueryWindow(last_token, 1, lead_in))
    for age, earlier in enumerate(questions[-2::-1][: settings.history_queries], start=1):
        windows.append(_history_window(prompt, earlier, 0.5**age, from_last_token, settings))
    pins = (*head, *endings, *_short_edge_paragraphs(prompt, latest, settings))
    return Query(tuple(windows), pins, open_suffix=is_answered and not from_last_token)


def _tokens_of(prompt: Prompt, turn: Turn, part: Span) -> Span:
    return prompt.token_span(Span(turn.content.begin + part.begin, turn.content.begin + part.end))


def _turn_ending(prompt: Prompt, turn: Turn, settings: Settings) -> Span:
    content = prompt.token_span(turn.content)
    ending = Span(max(content.begin, content.end - settings.query_tokens), content.end)
    if not settings.self_configured or ending == content:
        return ending
    # A short question after a long document: the document's last lines would outvote it.
    ending_bytes = Span(prompt.byte_span(ending).begin, turn.content.end)
    text = prompt.text_of(ending_bytes)
    starts = (
        [edge_paragraphs(text)[1].begin],
        [match.end() for match in _LINE_START.finditer(text)][-1:],
        [match.end() for match in _SENTENCE_START.finditer(text.rstrip("。".encode()))][-2:],
    )
    start = next((found[0] for found in starts if found and found[0]), 0)
    return prompt.token_span(Span(ending_bytes.begin + start, ending_bytes.end))


def _prose_windows(prompt: Prompt, turn: Turn, settings: Settings) -> tuple[list[Span], list[Span]]:
    if not settings.query_head:
        return [], []
    shortest = 1 if settings.self_configured else _SHORTEST_BLOCK

    def windows(block: Span | None, cap: int) -> list[Span]:
        rows = _tokens_of(prompt, turn, block) if block else Span(0, 0)
        if rows.size > cap:
            return [Span(rows.begin, rows.begin + cap // 2), Span(rows.end - cap // 2, rows.end)]
        return [rows] if rows.size >= shortest else []

    head, tail = prose_blocks(prompt.text_of(turn.content))
    return windows(head, settings.query_head_tokens), windows(tail, settings.query_tail_tokens)


def _short_edge_paragraphs(prompt: Prompt, turn: Turn, settings: Settings) -> list[Span]:
    """Where a question stands, whether or not it was recognised as one."""
    first, last = (_tokens_of(prompt, turn, part) for part in edge_paragraphs(prompt.text_of(turn.content)))
    caps = ((first, settings.query_head_tokens), (last, settings.query_tail_tokens))
    return [rows for rows, cap in caps if rows.size <= cap]


def _history_window(
    prompt: Prompt, turn: Turn, weight: float, from_last_token: bool, settings: Settings
) -> QueryWindow:
    ending = _turn_ending(prompt, turn, settings)
    reply = next((other for other in prompt.rendering.turns if other.message == turn.message + 1), None)
    if not from_last_token or reply is None or reply.role != "assistant":
        return QueryWindow(ending, weight)
    header_end = prompt.token_span(reply.content).begin
    return QueryWindow(Span(header_end - 1, header_end), weight, header_end - 1 - ending.begin)
