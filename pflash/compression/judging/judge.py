"""Judges a conversation's latest request. Whatever is not recognised with confidence needs everything."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from pflash.compression.judging.candidates import SHORT, Candidate, find_candidates
from pflash.compression.judging.classifier import Classifier, Embed, Reading, bundled_classifier
from pflash.compression.judging.enclosures import SEPARATOR, is_tool_result, outside_enclosures
from pflash.compression.judging.judgement import NEEDS, Judgement, Need
from pflash.compression.material.origin import lays_down_edits
from pflash.prompt.chat import Chat, Message

# How sure it must be that a sentence is a request at all. Pasted text has orders and questions of its own.
_BARS = {"edge": 0.5, "apart": 0.9, "buried": 0.97}
_UNSPOTTED_BAR, _UNTYPED_BAR = 0.7, 0.95
_DOUBT = 0.3  # beside a request, this much of a job or of a follow-up counts
_STANDING, _STEP, _OFFER = 0.7, 0.9, 0.5
_MOST_LOOKUPS = 3  # as many as the scorer follows
_MOST_TURNS = 6  # that a follow-up leans back over
_REPORTS_A_RUN = b"I ran this command:"  # aider's words, with which it asks for a fix
_NO_REQUEST = Judgement("everything", 0.0, "no_request")


def judge(chat: Chat, embed: Embed | None) -> Judgement:
    classifier = bundled_classifier()
    if embed is None:
        words, _ = _own_words(chat.messages[_latest_turn(chat.messages)])
        spotted = [it.text for it in find_candidates(words, classifier.spotter) if it.place == "edge" and it.is_spotted]
        return Judgement("everything", 0.0, "no_encoder", chat.query or "\n".join(spotted))
    reader = _Reader(classifier, embed, chat.messages[0].text if lays_down_edits(chat) else "")
    latest = reader.turn(chat.messages, chat.query, _MOST_TURNS)
    return latest if _is_settled(latest) else _most([latest, *reader.standing_orders(chat.messages)], latest.request)


class _Reader:
    def __init__(self, classifier: Classifier, embed: Embed, editing_rules: str) -> None:
        self.classifier, self.embed, self.editing_rules = classifier, embed, " ".join(editing_rules.split())

    def turn(self, messages: Sequence[Message], query: str | None, turns_left: int) -> Judgement:
        turn = _latest_turn(messages)
        words, has_material = _own_words(messages[turn])
        # An editor repeats its rules after the request.
        read = [(it, reading) for it, reading in self._read(words) if not self._is_editing_rule(it, reading)]
        named = self._read(query.encode()) if query else []
        found = self._requests(named) + self._requests(read, with_lookups=not self._requests(named))
        is_bare = len(words) <= SHORT and not has_material
        steps = [message for message in messages[turn.stop :] if message.role == "assistant"]

        leans = [
            it.text
            for it, reading in read
            if it.place == "edge" and it.is_typed and _leans(reading, len(words) <= SHORT)
        ]
        is_answer = _has_asked(messages[: turn.start])
        if not found and not (leans and is_answer) and is_bare and read and all(_is_idle(it) for _, it in read):
            if not steps:
                return Judgement("nothing", min(it.small_talk for _, it in read), "small_talk", words.decode())
            leans = [words.decode()]  # an agent goes on with its task
        if leans:
            leaned_on = self._leaned_on(messages[: turn.start], "\n".join(leans), turns_left)
            found += [replace(it, reason="leans") if found and it.reason == "follow_up" else it for it in leaned_on]
        if not found and words.startswith(_REPORTS_A_RUN):
            return Judgement("work", 1.0, "run")
        if not found:
            return replace(_NO_REQUEST, request=query or (words.decode() if is_bare else ""))
        if len({it.request for it in found if (it.need, it.reason) == ("passages", "request")}) > _MOST_LOOKUPS:
            found.append(Judgement("everything", 0.0, "many_questions"))
        return _most(found + self._step(steps, _STEP))

    def standing_orders(self, messages: Sequence[Message]) -> list[Judgement]:
        """Such as "Translate whatever I send", in system messages or at the start of earlier user messages."""
        system = [message for message in messages if message.role in ("system", "developer")]
        earlier = [message for message in messages[: _latest_turn(messages).start] if _is_users(message)]
        words, _ = _own_words(system)
        found = []
        for candidate, reading in self._read(words):
            if reading.standing >= max(_STANDING, _BARS[candidate.place]):
                need: Need = "work" if self._is_editing_rule(candidate, reading) else "everything"
                found.append(Judgement(need, reading.standing, "standing_order"))
            elif len(words) <= SHORT and reading.job >= _STEP:
                found.append(replace(self.classifier.judgement(candidate.text, reading), reason="standing_order"))
        starts = [outside_enclosures(it.data)[0][: SHORT // 2] for it in earlier[:1] + earlier[1:][-2:]]
        return found + [
            Judgement("everything", reading.standing, "standing_order")
            for _, reading in self._read(*starts)
            if reading.standing >= _STANDING
        ]

    def _is_editing_rule(self, candidate: Candidate, reading: Reading) -> bool:
        """Such as "Return the entire file", which asks for no more than work does."""
        return reading.standing > reading.job / 2 and candidate.text in self.editing_rules

    def _read(self, *texts: bytes) -> list[tuple[Candidate, Reading]]:
        found = [(it, _is_in_quotes(text)) for text in texts for it in find_candidates(text, self.classifier.spotter)]
        sentences = [it.text.strip('"') if is_in_quotes else it.text for it, is_in_quotes in found]
        return list(zip([it for it, _ in found], self.classifier.read(sentences, self.embed), strict=True))

    def _requests(self, read: list[tuple[Candidate, Reading]], with_lookups: bool = True) -> list[Judgement]:
        asking = {candidate.paragraph for candidate, reading in read if _is_request(candidate, reading)}
        found: list[Judgement] = []
        described = None
        for candidate, reading in read:
            if candidate.paragraph == described:  # after "Which function does this?" comes no order
                found[-1] = replace(found[-1], request=f"{found[-1].request}\n{candidate.text}")
            elif _is_request(candidate, reading) or (candidate.paragraph in asking and reading.job >= _DOUBT):
                judgement = self.classifier.judgement(candidate.text, reading)
                if judgement.need != "passages" or (with_lookups and _may_be_own_lookup(candidate)):
                    found.append(judgement)
                    described = candidate.paragraph if reading.pointer >= 0.7 else None
        return found

    def _leaned_on(self, before: Sequence[Message], words: str, turns_left: int) -> list[Judgement]:
        """A follow-up needs what the turn before it did, or what the assistant has just offered to do."""
        if not any(message.role == "user" for message in before):
            return []
        if not turns_left:
            return [_NO_REQUEST]
        earlier = self.turn(before[: _latest_turn(before).stop], None, turns_left - 1)
        if earlier.need == "nothing":
            skipped = self._leaned_on(before[: _latest_turn(before).start], "", turns_left - 1)
            earlier = _most(skipped) if skipped else _NO_REQUEST
        offers = [before[-1]] if _has_asked(before) else []
        request = f"{earlier.request}\n{words}".strip()
        return [replace(earlier, reason="follow_up", request=request), *self._step(offers, _OFFER)]

    def _step(self, replies: list[Message], least_job: float) -> list[Judgement]:
        """The end of what the assistant said last. It can raise the need, and never lowers it."""
        ending = replies[-1].data[-SHORT // 2 :].decode(errors="ignore").encode() if replies else b""
        return [
            replace(self.classifier.judgement(candidate.text, reading), reason="step")
            if reading.job >= least_job
            else Judgement("nothing", 1.0, "step", candidate.text)
            for candidate, reading in self._read(ending)[-2:]
        ]


def _is_in_quotes(text: bytes) -> bool:
    """`opencode run` puts a whole message in them, which would then read like a story's speech."""
    return len(text) <= SHORT and text.startswith(b'"') and text.endswith(b'"')


def _is_request(candidate: Candidate, reading: Reading) -> bool:
    if candidate.place != "edge":
        is_question = candidate.asks and candidate.is_typed and reading.lookup >= 1 - _DOUBT
        chance = reading.lookup + reading.job if is_question else max(reading.job, reading.lookup)
        return chance >= _BARS[candidate.place] and not candidate.may_be_pasted
    if not candidate.is_typed:
        return max(reading.job, reading.lookup) >= _UNTYPED_BAR and candidate.is_spotted
    if candidate.asks and not candidate.may_be_pasted:  # however much its words are those of a manual
        return reading.job + reading.lookup > reading.small_talk + reading.follow_up
    return reading.job + reading.lookup >= (_BARS["edge"] if candidate.is_spotted else _UNSPOTTED_BAR)


def _may_be_own_lookup(candidate: Candidate) -> bool:
    """A paste's titles and orders, such as "State the name of the publisher", read like lookups too."""
    return (candidate.asks or (candidate.is_typed and candidate.place == "edge")) and not candidate.may_be_pasted


def _is_idle(reading: Reading) -> bool:
    """A message of a few words is seldom a paste, so less will do where the rest of the probability says that it is."""
    return reading.small_talk >= max(0.2 - 0.15 * reading.other, 2.5 * (reading.job + reading.lookup))


def _has_asked(messages: Sequence[Message]) -> bool:
    """The assistant, at the end of the last message."""
    return bool(messages) and messages[-1].role == "assistant" and messages[-1].text.rstrip().endswith(("?", "？"))


def _leans(reading: Reading, is_short: bool) -> bool:
    return reading.follow_up >= (_DOUBT if is_short else _BARS["apart"])


def _is_settled(judgement: Judgement) -> bool:
    return judgement.need == "everything" and judgement.confidence >= 0.5


def _most(found: Sequence[Judgement], request: str | None = None) -> Judgement:
    """The greatest need. One sure job decides it, but lookups are only as sure as the least of them."""
    most = max(found, key=lambda it: (NEEDS.index(it.need), -it.confidence if it.need == "passages" else it.confidence))
    lines = dict.fromkeys(it.request for it in found if it.request)
    return replace(most, request="\n".join(lines) if request is None else request)


def _latest_turn(messages: Sequence[Message]) -> slice:
    """The last run of user messages that is more than a front end's reminders."""
    spoken = [index for index in reversed(range(len(messages))) if messages[index].role not in ("system", "developer")]
    for is_users, group in groupby(spoken, lambda index: _is_users(messages[index])):
        run = list(group)
        if is_users and any(any(outside_enclosures(messages[index].data)) for index in run):
            return slice(run[-1], run[0] + 1)
    return slice(0, 0)


def _is_users(message: Message) -> bool:
    return message.role == "user" and not is_tool_result(message.data)


def _own_words(messages: Iterable[Message]) -> tuple[bytes, bool]:
    """As one text, and whether material was taken out of it."""
    outsides = [outside_enclosures(message.data) for message in messages]
    return SEPARATOR.join(text for text, _ in outsides if text), any(has_material for _, has_material in outsides)
