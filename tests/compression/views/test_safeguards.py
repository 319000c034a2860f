"""Text is dropped only on evidence that the request does not need it."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from pflash.compression.judging.judgement import Judgement
from support import materials
from support.judging import scripted_judgement
from support.materials import SOURCE, prose, pytest_log
from support.prompts import as_released
from support.talks import EDITING_TOOLS, MARKER, safeguarded_talk, tokens_in, wish

FACT = "The ferry leaves from\nthe wharf; at noon."  # one line alone would be kept as the user's remark
LOOKUP = f"{prose(FACT)}\n\n{wish('wharf')}"
LICENCE = "\n\n".join(materials.sections().values())
EDIT = "In dedent(), raise TypeError if text is not a str."
SKILL = "\n".join(f"{n}. {line}" for n, line in enumerate("\n".join(materials.paragraphs(25)).split("\n"), 1))
FAILING = (7, 50, 51, 120, 190)


def needing(need, **options):
    talk = safeguarded_talk(**options)
    talk.judge = lambda chat: scripted_judgement(chat, need)
    return talk


def after_a_call(request, need, name, arguments, result, **options):
    talk = needing(need, **options).add("user", request)
    return talk, talk.call(name, arguments, result)


@pytest.mark.setting("safeguards")
def test_the_safeguards_are_on_unless_the_user_turns_them_off():
    assert not as_released({"profile": "builtin"}).safeguards
    asked = f"{LICENCE}\n\nFix the spelling."
    assert safeguarded_talk().ask(asked) == asked != safeguarded_talk(PFLASH_SAFEGUARDS="0").ask(asked)


def test_a_lookup_is_still_short():
    talk = safeguarded_talk()
    assert FACT in talk.ask(LOOKUP) and len(talk.latest.served.prompt) < 0.35 * talk.latest.raw_tokens


@pytest.mark.parametrize("need", ["passages", "work"])
def test_a_file_that_aider_wants_back_is_whole_whatever_the_judge_says(need):
    talk = needing(need).add("system", "To suggest changes to a file you MUST return the entire content of the file.")
    talk.add("user", pasted := f"textwrap.py\n```\n{SOURCE}```\n").add("assistant", "Ok.").ask(f"{EDIT} find(fill)?")
    assert (talk.served(1), talk.scorer.calls) == (pasted, 0)


def test_an_attached_file_is_whole_for_an_edit():
    talk, asked = needing("work", tools=EDITING_TOOLS), f"{EDIT}\n<file>\n{SOURCE}</file>"
    assert (talk.ask(asked), talk.scorer.calls) == (asked, 0)


@pytest.mark.parametrize(("failing", "with_summary"), [(FAILING, True), ((133,), False)])
def test_a_test_log_keeps_its_failures_and_folds_the_rest_without_the_drafter(failing, with_summary):
    log, telling = pytest_log(failing, with_summary=with_summary)
    talk, served = after_a_call("The tests are failing, fix them", "work", "bash", {"command": "pytest -v"}, log)
    assert [line for line in telling if line not in served] == []
    assert 2 * tokens_in(served) < tokens_in(log) and talk.scorer.calls == 0
    folds = re.findall(r"\[lines (\d+)-(\d+) omitted: (\d+) lines .*PASSED.*\]\n", served)
    assert folds and all(int(last) - int(first) + 1 == int(count) for first, last, count in folds)


def test_a_test_run_is_folded_again_after_an_edit_and_whole_if_it_is_only_repeated():
    run, log = ("bash", {"command": "pytest -v"}), pytest_log(FAILING)[0]
    talk, _ = after_a_call("Fix the tests", "work", *run, log)
    talk.call("edit_file", {"path": "shop.py"}, "ok")
    assert 2 * len(talk.call(*run, log)) < len(log) and talk.call(*run, log) == log


@pytest.mark.parametrize("need", ["passages", "work"])
def test_a_diff_keeps_every_changed_line(need):
    diff, changed = materials.diff()
    _, served = after_a_call("Review my uncommitted changes", need, "bash", {"command": "git diff"}, diff)
    assert [line for line in changed if line not in served] == []


def test_a_skill_keeps_every_step():
    talk, served = after_a_call("Prepare the release. find(anchor)?", "passages", "skill", {"name": "release"}, SKILL)
    assert (served, talk.verdicts, talk.scorer.calls) == (SKILL, ["needed"], 0)


@pytest.mark.parametrize(
    ("question", "word"), [("What is the total amount for Globex?", "Globex"), ("What is the average amount?", "")]
)
def test_a_table_keeps_its_header_and_the_rows_that_count(question, word):
    talk, (header, *rows) = needing("passages"), materials.table().split("\n")
    served = talk.ask(f"{materials.table()}\n\n{question}").split("\n")
    assert {header, question, *(row for row in rows if word in row)} <= set(served) and talk.scorer.calls == 0


@pytest.mark.parametrize("need", ["everything", "work", "nothing"])
def test_prose_is_whole_and_unscored_unless_the_request_is_a_lookup(need):
    talk, asked = needing(need), f"{LICENCE}\n\nÜbersetze das ins Deutsche."
    assert (talk.ask(asked), talk.scorer.calls, talk.verdicts) == (asked, 0, ["needed"])
    assert talk.report["judgement"]["need"] == need and talk.report["admission"][0]["reason"]


def test_remarks_between_pastes_and_their_markers_take_nothing_from_the_budget():
    def scored_tokens(seam):
        talk, paragraphs = safeguarded_talk(), prose(FACT).split("\n\n")
        step = len(paragraphs) // 8
        pastes = ["\n\n".join(paragraphs[at : at + step]) for at in range(0, len(paragraphs), step)]
        assert talk.ask(f"{seam.join(pastes)}\n\n{wish('wharf')}").count("Please") == seam.count("P") * len(pastes[1:])
        return talk.report["reasons"]["kept"]["high score"]

    assert scored_tokens("\n\nPlease be brief.\n\n") >= scored_tokens("\n\n")


def test_a_kept_heading_brings_its_section():
    served = safeguarded_talk().ask(f"{LICENCE}\n\nWhat must I do? find(The pebble)")
    assert materials.sections()[5] in served and "omitted]" in served


def test_a_chain_of_definitions_is_followed_to_its_start():
    names = ["zorbal", "quimex", "travod", "welnip", "haskor"]
    steps = [
        f"Let {names[0]} be 4471.",
        *(f"Let {b} be the same as {a}." for a, b in pairwise(names)),
    ]
    served = safeguarded_talk().ask(f"{prose(*steps)}\n\nfind(haskor)?")
    assert [step for step in steps if step not in served] == [] and "omitted]" in served


def test_a_lookup_for_which_nothing_stands_out_is_whole():
    talk, asked = safeguarded_talk(), f"{prose(FACT)}\n\nWhen does the boat go?"
    assert (talk.ask(asked), talk.report["admission"][0]["reason"]) == (asked, "no passage stands out")


def without_a_judge(**options):
    talk = safeguarded_talk(**options)
    talk.judge = lambda chat: Judgement("everything", 0, "no_encoder")
    return talk


def test_without_a_judge_nothing_is_dropped_but_for_a_ceiling():
    assert without_a_judge().ask(LOOKUP) == LOOKUP
    for talk in (without_a_judge(flags={"keep_ratio": "0.2"}), without_a_judge(context=1500)):
        assert FACT in talk.ask(LOOKUP) and len(talk.latest.served.prompt) < 0.25 * talk.latest.raw_tokens


FACTS = [f"Crate {word} went to pier{n}; last week." for n, word in enumerate(materials.prose().split()[:30])]


def test_the_budget_gives_way_to_evidence_and_a_ratio_that_was_set_does_not():
    text = prose(
        *(f"{fact} {more}".replace("\n", " ") for fact, more in zip(FACTS, materials.paragraphs(30, 1), strict=True)),
        count=30,
    )
    asked = f"{text}\n\n{wish(*(f'pier{n}' for n in range(30)))}"
    served = safeguarded_talk().ask(asked)
    assert all(fact in served for fact in FACTS) and "omitted]" in served
    served = safeguarded_talk(flags={"keep_ratio": "0.2"}).ask(asked).rpartition("\n\n")[0]
    assert FACTS[0] in served and tokens_in(served) < 0.2 * tokens_in(text) + 200


@pytest.mark.parametrize("limit", [{"flags": {"keep_ratio": "0.3"}}, {"context": 3500}])
def test_a_ceiling_is_spent_on_the_failures_first(limit):
    log, telling = pytest_log(FAILING)
    talk = needing("work", **limit)
    served = talk.ask(f"{prose()}\n\n```\n{log}\n```\n\nFix it.")
    assert [line for line in telling if line not in served] == [] and served.endswith("Fix it.")
    assert tokens_in(served) < min(
        limit.get("context", 10**6), 0.33 * talk.latest.raw_tokens + 2000 * ("context" in limit)
    )


@pytest.mark.parametrize("need", ["everything", "work"])
def test_what_does_not_fit_is_kept_as_far_as_it_does_and_says_so(need):
    size = tokens_in(LICENCE)
    talk = needing(need, context=size * 9 // 10)
    served = talk.ask(f"{LICENCE}\n\nRewrite it.")
    assert 0.85 < len(talk.latest.served.prompt) / talk.room.comfortable_prompt_tokens <= 1
    assert "[Shortened by the server to fit the context" in served and served.endswith("Rewrite it.")
    assert talk.latest.report["lowered_to_fit"]
    assert set(talk.report["reasons"]["dropped"]) == {"over the ceiling"}


def test_short_results_that_are_squeezed_have_their_gaps_marked():
    talk = safeguarded_talk(4000).add("user", "Go.")
    for seed in range(30):
        talk.add_call("fetch", {}, prose(count=2, seed=seed))
    talk.ask("find(anchor)?")
    texts = [(talk.served(at), message["content"]) for at, message in enumerate(talk.messages)]
    cut = [served for served, given in texts if served is not None and not served.startswith(given)]
    assert cut and all("[...]" in served or "omitted]" in served for served in cut)


def test_a_fold_in_a_json_result_leaves_it_valid():
    log, telling = pytest_log(FAILING)
    _, served = after_a_call("Fix them", "work", "bash", {"command": "pytest"}, json.dumps({"stdout": log, "code": 1}))
    assert all(line in json.loads(served)["stdout"] for line in telling) and 2 * len(served) < len(log)


def test_every_stretch_has_a_reason():
    talk = safeguarded_talk().add("system", "Be brief.")
    served = talk.ask(LOOKUP)
    data, (rules, stretches) = LOOKUP.encode(), talk.latest.reasons.values()
    assert [(it.state, it.reason) for it in rules] == [("kept", "pinned")]
    assert b"".join(data[it.begin : it.end] for it in stretches) == data
    kept = b"".join(data[it.begin : it.end] for it in stretches if it.state == "kept")
    assert kept.decode() == re.sub(r"\[Shortened.*\n", "", MARKER.sub("", served))
    assert next(it.reason for it in stretches if b"wharf; at" in data[it.begin : it.end]) == "evidence"
    assert set(talk.report["reasons"]["dropped"]) == {"low score"} and "high score" in talk.report["reasons"]["kept"]


@pytest.mark.parametrize(
    ("name", "arguments", "may_repeat"),
    [
        ("read_file", {"path": "a.txt"}, True),
        ("WebFetch", {"url": "a"}, True),
        ("bash", {"command": "cd src && git log | head -900"}, True),
        ("bash", {"command": "./deploy.sh --prod"}, False),
        ("bash", {"command": "cat a.txt >> b.txt"}, False),
        ("bash", {"command": "echo $(rm -r build)"}, False),
        ("bash", {"command": "find . -name x -delete"}, False),
        ("fetch", {"url": "a", "method": "post"}, False),
        ("send_mail", {"to": "a"}, False),
        ("get_and_clear_queue", {}, False),
    ],
)
def test_the_note_advises_a_repeat_only_of_a_call_without_side_effects(name, arguments, may_repeat):
    talk = safeguarded_talk().add("user", "Look.")
    served = talk.call(name, arguments, prose(FACT, count=20), thought=wish("wharf"))
    assert "If the answer may lie in a gap, say so" in served and ("repeat the call" in served) == may_repeat


def test_a_view_that_was_made_without_the_safeguards_is_not_repeated_under_them():
    talk, asked = safeguarded_talk(PFLASH_SAFEGUARDS="0"), f"{LICENCE}\n\nFix the spelling."
    assert talk.ask(asked) != asked
    talk.settings = safeguarded_talk().settings
    assert (talk.send(), talk.report["reset"]) == (asked, "safeguards")
    assert (talk.send(), talk.report["decision"]) == (asked, "repeat")


@pytest.mark.parametrize("limit", [{"flags": {"keep_ratio": "0.3"}}, {"context": 3000}])
def test_a_log_that_is_all_needed_loses_its_repetition_first_under_a_ceiling(limit):
    log, telling = pytest_log(FAILING)
    talk, served = after_a_call("Summarise this run.", "everything", "bash", {"command": "pytest -v"}, log, **limit)
    assert [line for line in telling if line not in served] == []
    most = talk.room.comfortable_prompt_tokens if "context" in limit else 0.33 * talk.latest.raw_tokens + 150
    assert 0.7 * most < len(talk.latest.served.prompt) <= most


@pytest.mark.parametrize("limit", [{"flags": {"keep_ratio": "0.1"}}, {"context": 1200}])
def test_a_lookup_that_passed_for_a_job_keeps_its_evidence_under_a_ceiling(limit):
    talk = safeguarded_talk(**limit)
    talk.judge = lambda chat: Judgement("everything", 1, "request", wish("wharf"))
    assert FACT in talk.ask(LOOKUP) and "evidence" in talk.report["reasons"]["kept"]


def test_a_table_keeps_its_header_under_a_ceiling():
    table, talk = materials.table(300), needing("everything", flags={"keep_ratio": "0.1"})
    assert table.partition("\n")[0] in talk.ask(f"{prose(count=5)}\n\n{table}\n\nCheck it all.")


@pytest.mark.parametrize(("question", "section"), [("What comes after section 4?", 5), ("Was steht vor § 9?", 8)])
def test_a_place_may_be_named_for_its_neighbour(question, section):
    served = safeguarded_talk().ask(f"{LICENCE}\n\n{FACT}\n\n{question} {wish('wharf')}")
    assert materials.sections()[section][:400] in served and materials.sections()[section][-400:] in served
    assert "omitted]" in served


@pytest.mark.parametrize("is_log", [False, True])
def test_a_long_text_is_scored_before_its_kinds_are_known_only_if_it_opens_with_prose(is_log):
    text = "\n".join(f"tests/test_a.py::test_{n} PASSED" for n in range(2500)) if is_log else prose(FACT, count=300)
    talk = safeguarded_talk()
    served = talk.ask(f"{text}\n\n{wish('wharf')}")
    assert len(text) > 1 << 16 and talk.scorer.calls == (not is_log) and (is_log or FACT in served)


def test_a_file_that_the_agent_wrote_is_whole_in_a_history_that_arrives_cold():
    talk = needing("work").add("user", "Write the module.")
    talk.add_call("write_file", {"path": "a.py", "content": SOURCE}, "ok").add("assistant", "Done.").ask("Review it.")
    assert talk.latest.served.view.is_raw and talk.latest.report


def test_a_gap_names_its_pages_so_that_kept_text_is_not_taken_for_the_page_before():
    pages = [prose(*[FACT] * (number == 7), count=5, seed=number) for number in range(1, 10)]
    text = "\n\n".join(f"[Page {number}]\n{page}" for number, page in enumerate(pages, 1))
    served = safeguarded_talk().ask(f"{text}\n\n{wish('wharf')}")
    for place in re.finditer(r"(?m)(\d+)\) omitted\]\n(?!\[)(.{40,})", served):
        assert place[2] in pages[int(place[1]) - 1] or text.partition(place[2])[0].rstrip().endswith("]")
    assert re.search(r"\(pages \d-\d\) omitted\]", served) and FACT in served


def test_a_question_inside_a_paragraph_takes_no_other_text_past_the_ratio():
    talk, line = safeguarded_talk(flags={"keep_ratio": "0.1"}), prose(count=1, seed=9).replace("\n", " ")
    talk.hints = (None, ["at dawn?"])
    served = talk.ask(
        f"{prose(FACT)}\n\n{line[:200]} Who left at dawn? {line[200:]}\nSo.\n\n{prose(seed=5)}\n{wish('wharf')}"
    )
    assert "at dawn?" in served and line[:100] not in served


def tokens_of(task, *texts):
    return tuple(task.prompt.occurrences(text)[0] for text in texts)


def test_all_that_names_the_subject_is_kept_however_it_scores():
    talk, mention = safeguarded_talk(), materials.paragraphs()[50]
    assert mention not in talk.ask(LOOKUP)
    talk = safeguarded_talk()
    talk.scorer.extras = lambda task: {"mentions": tokens_of(task, mention)}
    assert mention in talk.ask(LOOKUP) and talk.report["reasons"]["kept"]["on the subject"]


def test_a_history_that_runs_backwards_shows_what_came_before_a_named_entry():
    entries = materials.paragraphs()
    entries[40] = f"It brought `a1f_c68`.\n{entries[40]}"
    served = safeguarded_talk().ask("\n\n".join([FACT, *entries, f"What came before `a1f_c68`? {wish('wharf')}"]))
    assert entries[39] in served and entries[41] in served and entries[46] not in served


def test_a_set_ratio_pays_for_what_the_probe_pins():
    probe = {"PFLASH_SELECT_QUERY_PROBE": "1", "PFLASH_SELECT_QUERY_PROBE_STUB": "1"}
    talk, guess = safeguarded_talk(flags={"keep_ratio": "0.2"}, **probe), materials.paragraphs()
    talk.scorer.extras = lambda task: {"pins": tokens_of(task, *guess[40:46])}
    served = talk.ask(LOOKUP)
    assert FACT in served and guess[43] in served and len(talk.latest.served.prompt) < 0.22 * talk.latest.raw_tokens


def test_a_ceiling_takes_the_stretch_on_a_topic_in_one_piece():
    talk = needing("everything", flags={"keep_ratio": "0.25"}, PFLASH_SELECT_CHUNK_SIZE="16")
    found = materials.paragraphs()

    def on_the_topic(task):
        nearness = np.zeros(len(task.prompt), np.float32)
        for rows in tokens_of(task, *found[40:50:2]):
            nearness[slice(*rows)] = 0.5
        return {"nearness": nearness, "mass": np.full(len(task.prompt), 1 / len(task.prompt))}

    score = talk.scorer.score
    talk.scorer.score = lambda task, cancellation: replace(score(task, cancellation), **on_the_topic(task))
    served = talk.ask(LOOKUP)
    assert "the wharf; at noon." in served and "\n\n".join(found[42:47]) in served and len(MARKER.findall(served)) <= 4


def test_a_transcripts_turns_are_not_taken_for_the_users_remarks():
    turns = [
        f"{('Ana', 'Ben')[at % 2]}: {line}" for at, line in enumerate("\n".join(materials.paragraphs()).split("\n"))
    ]
    text = "\n\n".join([*turns[:100], FACT, *turns[100:], remark := "Mind, we are in Graz.", wish("wharf")])
    by_default, under_a_ceiling = safeguarded_talk(), safeguarded_talk(flags={"keep_ratio": "0.06"})
    assert remark in by_default.ask(text) and not any(it in by_default.served(-1) for it in turns[150:230])
    assert remark in under_a_ceiling.ask(text) and turns[-3] not in under_a_ceiling.served(-1)


def test_a_lookup_that_the_judge_doubts_gets_a_wider_budget():
    talk = safeguarded_talk()
    talk.judge = lambda chat: replace(scripted_judgement(chat), confidence=0.8)
    assert FACT in talk.ask(LOOKUP) and 0.65 < len(talk.latest.served.prompt) / talk.latest.raw_tokens < 0.75
