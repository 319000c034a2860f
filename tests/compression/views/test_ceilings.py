"""What a ratio that the user sets is spent on."""

from dataclasses import replace

import numpy as np
import pytest

from pflash.prompt.prompt import Span
from support import materials
from support.materials import prose
from support.talks import MARKER, numbered, safeguarded_talk, tokens_in, wish

TEXT = "\n\n".join(f"{it} It is at pier{n}; as ever." for n, it in enumerate(materials.paragraphs(80, 1)))
WISH = wish(*(f"pier{n}" for n in range(5, 80, 6)))


def alone(ratio, **environment):
    """As `pflash compress` serves it."""
    talk = safeguarded_talk(flags={"keep_ratio": ratio}, **environment)
    talk.settings = replace(talk.settings, stands_alone=True)
    return talk


def test_a_tight_ratio_buys_text_and_no_line_numbers_that_nobody_can_ask_for():
    talk = alone("0.2")
    served, kept = talk.ask(f"{TEXT}\n\n{WISH}"), talk.report["reasons"]["kept"]
    assert served.count("[omitted]\n") >= 6 and not MARKER.search(served)
    spent = len(talk.latest.served.prompt) - kept["pinned"] - kept["the request"]
    assert 0.19 * tokens_in(TEXT) < spent <= 0.2 * tokens_in(TEXT)


@pytest.mark.parametrize("why", ["roomy", "later turns", "printed numbers", "a result"])
def test_otherwise_gaps_keep_their_line_numbers(why):
    talk = safeguarded_talk(flags={"keep_ratio": "0.2"}) if why == "later turns" else alone("0.2")
    talk = alone("0.3") if why == "roomy" else talk
    if why == "a result":
        served = talk.add("user", WISH).call("fetch", {"url": "a"}, TEXT)
    else:
        served = talk.ask(f"{numbered(TEXT) if why == 'printed numbers' else TEXT}\n\n{WISH}")
    assert MARKER.search(served) and "[omitted]" not in served


@pytest.mark.parametrize(("wanted_share", "is_whole"), [(0, True), (0.6, False)])
def test_passages_are_kept_whole_unless_the_scorer_is_only_guessing(wanted_share, is_whole):
    talk, found = alone("0.12", PFLASH_SELECT_CHUNK_SIZE="256"), materials.paragraphs()
    score = talk.scorer.score

    def with_a_lead_in_every_fifth(task, cancellation):
        text, mass, leads = task.prompt.rendering.text, np.ones(len(task.prompt)), []
        for rank, paragraph in enumerate(found[5::5]):
            begin = text.index(paragraph.encode())
            leads.append(task.prompt.token_span(Span(begin, begin + paragraph.index("\n"))))
            mass[slice(*leads[-1])] = 100 - rank
        changes = {"mass": mass / mass.sum(), "leads": tuple(leads), "wanted_share": wanted_share}
        return replace(score(task, cancellation), **changes)

    talk.scorer.score = with_a_lead_in_every_fifth
    served = talk.ask(f"{prose('The wharf; is shut.')}\n\n{wish('wharf')}")
    shown = [paragraph for paragraph in found[5::5] if paragraph.partition("\n")[0] in served]
    assert len(shown) >= 3 and (2 * sum(paragraph in served for paragraph in shown) > len(shown)) == is_whole


def test_a_word_such_as_after_in_a_long_request_does_not_outrank_the_scores():
    def shows_what_follows(aside):
        talk, found = alone("0.12"), materials.paragraphs()
        talk.scorer.extras = lambda task: {"evidence": ()}
        text = "\n\n".join([*found[:3], "The old mill burned down.", *found[3:5], TEXT])
        return found[4] in talk.ask(f'{text}\n\n{aside}what came after "old mill burned"? {WISH.replace(" ", "")}')

    assert shows_what_follows("") and not shows_what_follows("A friend of mine has asked me this twice now, and so ")
