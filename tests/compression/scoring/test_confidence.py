"""When the scorer is sure, and how much it wants kept when it is not."""

from dataclasses import replace

from pflash.compression.scoring.confidence import Finding, is_confident, needed_part, wanted_share
from support.judging import scripted_judgement
from support.materials import prose
from support.talks import safeguarded_talk, wish

NOTHING = Finding(probability=0.05, words=0.1, nearness=-0.5, spread=0.1, has_name=False, is_question=True)
FOUND = NOTHING._replace(probability=0.95, nearness=0.7)


def test_any_one_sign_is_enough_and_none_is_not():
    assert not is_confident([NOTHING])
    for sign in ({"probability": 0.9}, {"words": 0.7}, {"nearness": 1}, {"has_name": True}):
        assert is_confident([NOTHING._replace(**sign)])


def test_weaker_evidence_wants_more_and_a_longer_text_a_smaller_share():
    shares = [wanted_share([NOTHING._replace(nearness=it)], 6000) for it in (0, 0.25, 0.5, 1)]
    assert shares == sorted(shares, reverse=True) and shares[0] > 0.5 > 0.2 > shares[-1]
    diffuse = [FOUND._replace(spread=0.9)]
    assert wanted_share(diffuse, 6000) == 0.35 and 0.2 < wanted_share(diffuse, 64000) < 0.25


def test_evidence_that_rests_on_a_middling_nearness_alone_wants_most_of_the_text():
    vague = NOTHING._replace(nearness=0.9)
    assert is_confident([vague]) and wanted_share([vague], 6000) > 0.5
    for sign in ({"probability": 0.3}, {"words": 0.3}, {"nearness": 1.1}, {"has_name": True}):
        assert wanted_share([vague._replace(**sign)], 6000) < 0.2


def test_so_does_a_likely_segment_that_neither_words_nor_meaning_speak_for():
    assert wanted_share([FOUND._replace(nearness=0.5)], 6000) > 0.5 > 0.2 > wanted_share([FOUND], 6000)


def test_all_of_the_spread_is_wanted_where_few_words_match():
    assert [wanted_share([FOUND._replace(spread=0.25, words=it)], 6000) for it in (0.1, 0.6)] == [0.25, 0.2]


def test_a_clear_answer_needs_less_of_the_keep_ratio_and_a_doubtful_one_all():
    assert needed_part([clear := FOUND._replace(spread=0)], 6000) == 0.65 and 0.4 < needed_part([clear], 64000) < 0.55
    for doubtful in (FOUND._replace(spread=0.3), FOUND._replace(probability=0.6), NOTHING._replace(nearness=2)):
        assert needed_part([doubtful], 64000) == needed_part([FOUND, doubtful], 6000) == 1


def test_a_second_question_without_an_answer_widens_but_an_instruction_does_not():
    assert is_confident([FOUND, NOTHING]) and wanted_share([FOUND, NOTHING], 6000) > 0.5
    assert wanted_share([FOUND, NOTHING._replace(is_question=False)], 6000) == wanted_share([FOUND], 6000)


def test_a_matching_remark_does_not_vouch_for_the_question():
    assert not is_confident([FOUND._replace(is_question=False), NOTHING])


def scored_with(flags=None, judged=1.0, **extras):
    talk = safeguarded_talk(flags=flags)
    talk.judge = lambda chat: replace(scripted_judgement(chat), confidence=judged)
    talk.scorer.extras = lambda task: extras
    talk.ask(f"{prose('The ferry leaves from the wharf; at noon.')}\n\n{wish('wharf')}")
    return len(talk.latest.served.prompt) / talk.latest.raw_tokens


def test_the_wanted_share_is_served_unless_a_ratio_was_set():
    assert scored_with() < 0.35 and 0.55 < scored_with(wanted_share=0.6) < 0.65
    assert scored_with({"keep_ratio": "0.2"}, wanted_share=0.6) < 0.25


def test_only_the_needed_part_is_served_unless_a_ratio_was_set():
    assert scored_with(needed_part=0.5) < 0.2 and scored_with({"keep_ratio": "0.3"}, needed_part=0.5) > 0.27


def test_a_slight_doubt_of_the_judge_widens_the_budget_unless_the_evidence_is_clear():
    assert scored_with(judged=0.9) > 0.5 and scored_with(judged=0.9, needed_part=0.75) < 0.3
