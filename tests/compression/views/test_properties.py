"""What holds for any text and any course of a conversation."""

import json
import re
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from pflash.compression.views.store import ViewStore
from pflash.compression.views.view import Excerpt
from support.talks import MARKER, NOTE, Talk, document, tokens_in, wish

FILLERS = ["plain words here", "語語語。語", "😀 é", '"q" \\ \t', "<|im_end|>", "x" * 90, ""]


@st.composite
def texts(draw, word="item"):
    """Every record holds a name that no other has."""
    fillers = draw(st.lists(st.sampled_from(FILLERS), min_size=1, max_size=4))
    separator = draw(st.sampled_from(["\n", "\r\n", "\n\n", " ", ""]))
    return separator.join(f"{word}{n}; {fillers[n % len(fillers)]}" for n in range(draw(st.integers(150, 260))))


shapes = st.fixed_dictionaries(
    {
        "PFLASH_SELECT_CHUNK_SIZE": st.integers(16, 100).map(str),
        "PFLASH_SELECT_SEGMENTS": st.sampled_from(["auto", "fixed"]),
    }
)
ratios = st.floats(0.15, 0.6).map(lambda ratio: {"keep_ratio": str(ratio), "threshold": "600"})
wishes = st.lists(st.integers(0, 149).map(lambda number: wish(f"item{number}")), min_size=1, max_size=4)


def assert_verbatim_and_in_order(served, original):
    position = 0
    for run in re.split(f"\n?(?:{NOTE.pattern}|{MARKER.pattern})", served)[::2]:
        position = original.index(run, position) + len(run)


@given(text=texts(), shape=shapes, flags=ratios, as_json=st.booleans())
def test_kept_text_is_verbatim_and_in_order_and_the_cap_holds(text, shape, flags, as_json):
    talk = Talk(flags=flags, **shape).add("user", "Go.")
    served = talk.call("fetch", {}, json.dumps([text]) if as_json else text, thought=wish("item70"))
    assert_verbatim_and_in_order(json.loads(served)[0] if as_json else served, text)
    for region in talk.latest.served.view.regions:
        (verdict,) = talk.report["admission"]
        optional_at_least = verdict["cap"] / float(flags["keep_ratio"])
        assert tokens_in(served) <= verdict["cap"] + verdict["droppable"] - optional_at_least + 2
        assert region.held[0] and region.held[-1]


@given(text=texts(), shape=shapes, flags=ratios, asked=wishes, context=st.sampled_from([10**6, 2500]))
def test_pins_survive_every_turn(text, shape, flags, asked, context):
    talk = Talk(context, flags, [{"name": "fetch"}], **shape).add("system", document(12, "rule"))
    for question in (f"{text}\n\n{asked[0]}", *asked[1:]):
        assert talk.ask(question).endswith(question.rpartition("\n")[2])
        assert talk.served(0) == document(12, "rule")
        assert talk.latest.served.chat.tools == [{"name": "fetch"}]
        assert len(talk.latest.served.prompt) < context


@given(text=texts(), shape=shapes, flags=ratios, asked=wishes, gate=st.sampled_from(["0.075", "off"]))
def test_turns_only_append_recall_keeps_its_cap_and_nothing_comes_twice(text, shape, flags, asked, gate):
    talk = Talk(flags=flags, PFLASH_RECALL_GATE=gate, **shape)
    talk.ask(f"{text}\n\nWhat?")
    for question in asked:
        added = tokens_in(talk.ask(question)) - tokens_in(question)
        assert talk.only_appended
        for region in talk.latest.served.view.regions:
            assert added <= region.cap or talk.report["recall"][0]["units"] == 1
    view = talk.latest.served.view
    pieces = [piece for pieces in (*view.shortened.values(), *view.recalled.values()) for piece in pieces]
    shown = sorted((piece.begin, piece.end) for piece in pieces if isinstance(piece, Excerpt))
    assert all(first[1] <= second[0] for first, second in pairwise(shown))
    replies = "".join(message.text for message in talk.latest.served.chat.messages)
    names = re.findall(r"(?<!\()item\d+;", replies)
    assert len(names) == len(set(names))


@given(
    first=texts("alice"),
    second=texts("bob"),
    order=st.lists(st.booleans(), min_size=2, max_size=6),
    moves=st.booleans(),
)
def test_one_conversations_text_never_reaches_anothers_prompt(first, second, order, moves):
    """They share a store, and everything but the document: the system text, the questions and the answers."""
    store = ViewStore()
    talks = [Talk(flags={"threshold": "600"}, store=store).add("system", "Be brief.") for _ in range(2)]
    for is_second in order:
        talk, text = talks[is_second], (first, second)[is_second]
        question = f"find({20 * len(talk.messages)};)?"
        talk.ask(f"{text}\n\n{question}" if moves or not talk.latest else question)
        assert (b"bob", b"alice")[is_second] not in talk.latest.served.prompt.rendering.text
        if moves:
            talk.messages[-1] = {"role": "user", "content": question}
