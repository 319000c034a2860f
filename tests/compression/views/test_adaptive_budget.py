import numpy as np
import pytest

from pflash.compression.selection.budget import widened
from support.talks import Talk, document, wish

BY_LENGTH = {"keep_ratio": None}


@pytest.mark.parametrize(("holders", "wanted"), [(10, 0.2), (401, 0.281), (571, 0.4), (590, 1), (1000, 1)])
def test_the_ratio_grows_with_the_share_of_tokens_that_hold_the_mass(holders, wanted):
    """Of n equal tokens, 70% of the mass needs 0.7 n, and e to the entropy is n."""
    assert widened(0.2, (np.arange(1000) < holders) / holders) == pytest.approx(wanted)


def share_served(question, flags=BY_LENGTH, **environment):
    talk = Talk(flags=flags, **environment)
    talk.ask(f"{document()}\n\n{question}")
    return len(talk.latest.served.prompt) / talk.latest.raw_tokens


@pytest.mark.setting("adaptive_budget")
@pytest.mark.parametrize("unified", ["0", "1"])
def test_a_question_about_no_part_in_particular_gets_the_whole_text(unified):
    adaptive = {"PFLASH_ADAPTIVE_BUDGET": "1", "PFLASH_UNIFIED_VIEW": unified}
    assert share_served("How many items are there?", **adaptive) == 1
    assert share_served(wish("item7", "item90", "item200"), **adaptive) < 0.35
    assert share_served("How many items are there?", PFLASH_UNIFIED_VIEW=unified) < 0.35
    for explicit in ({"keep_ratio": "0.3"}, {"keep_ratio": None, "curve": "1000:0.3"}):
        assert share_served("How many items are there?", explicit, **adaptive) < 0.35


def test_a_widened_budget_still_fits_the_context_and_spares_no_tool_result():
    talk = Talk(2000, BY_LENGTH, PFLASH_ADAPTIVE_BUDGET="1")
    talk.ask(f"{document()}\n\nHow many items are there?")
    assert 1000 < len(talk.latest.served.prompt) < 2000 < talk.latest.raw_tokens
    agent = Talk(flags=BY_LENGTH, PFLASH_ADAPTIVE_BUDGET="1").add("user", "Go.")
    assert "omitted" in agent.call("search", {}, document())
