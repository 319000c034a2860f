"""The bundled judge with the real encoder, on requests that are not among its examples."""

import json
import textwrap
from dataclasses import replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

from pflash.compression.assets.finding_encoder import find_encoder
from pflash.compression.judging.judge import judge
from pflash.config.resolve import resolve_settings
from pflash.models.encoder.encoder import Encoder
from pflash.prompt.chat import parse_chat
from pflash.runtime.devices import open_device

pytestmark = pytest.mark.hub

MANUAL = topics["async"] + "\n" + topics["with"]
CODE = Path(textwrap.__file__).read_text()
LOOKUP, JOB = "In which version was the with statement extended?", "Put all of this into Italian."
FAQ = "\n\n".join(
    f"{question}\n{answer} Our staff are there from nine to five on working days, and will be glad to help."
    for question, answer in [
        ("When does the pool open?", "It opens at seven."),
        ("Where can I park?", "There is a garage behind the hotel."),
        ("How much is breakfast?", "It costs twelve euros."),
        ("Who keeps lost property?", "The porter does."),
        ("What is the wifi called?", "It has the name of the hotel."),
        ("Where is the lift?", "It is next to the stairs."),
        ("When is check-out?", "It is at eleven."),
    ]
)
TITLED = f"{'GNU GENERAL PUBLIC LICENSE':^70}\n\n{MANUAL}\n\nState the name of the publisher.\n\n{MANUAL}"
TRANSCRIPT = "\n".join(
    f"{['Ana', 'Ben', 'Cy'][turn % 3]}: {line}"
    for turn, line in enumerate(["When is the launch?", "In May. Summarise the plan for us.", "Who pays for it?"] * 20)
)


@pytest.fixture(scope="module")
def embed():
    encoder = Encoder(find_encoder(resolve_settings({}, drafter="any.gguf", environment={})), open_device("cpu", 1))
    one = cache(lambda text: encoder.embed([text], adapted=True)[0])
    return lambda texts: np.array([one(text) for text in texts])


@pytest.fixture
def judged(embed):
    def run(*messages, query=None):
        """A message is a user's text, or a pair of a role and a text, or a whole message."""
        pairs = [("user", it) if isinstance(it, str) else it for it in messages]
        chat = parse_chat([it if isinstance(it, dict) else {"role": it[0], "content": it[1]} for it in pairs])
        return judge(replace(chat, query=query), embed)

    return run


def step(text):
    call = {"id": "1", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Translate this into German.\n" * 50}
    return {"role": "assistant", "content": text, "tool_calls": [call]}, result


@pytest.mark.parametrize(
    ("need", "requests"),
    [
        (
            "passages",
            [
                "How many weeks' notice must the buyer give?",
                "Tell me when the ferry leaves.",
                "What does split_url return?",
                "Which exception is raised when a name is not found at all?",
                "Wer hat die Brücke entworfen?",
                "¿Cuánto cuesta la entrada?",
                "Où est enterré le général ?",
                "Когда открылся театр?",
                "这家医院是哪一年成立的？",
                "校長の名前は何ですか？",
                "Vem grundade företaget?",
            ],
        ),
        (
            "work",
            [
                "Two tests are broken, please repair them.",
                "Why does the nightly build keep failing?",
                "Revisa este parche.",
            ],
        ),
        (
            "everything",
            [
                "Summarize the document in 3 bullets.",
                "What are my duties under this lease?",
                "Which paragraphs mention insurance?",
                "Does she ever mention her brother?",
                "Which hotel is the cheapest?",
                "how many times does it say sorry",
                "Übersetz den Brief ins Polnische.",
                "¿Hay algo sospechoso en el contrato?",
                "Сделай из этого таблицу.",
                "把这篇文章改写成新闻稿。",
                "Sammanfatta texten.",
                "qwfp zxcv arst",
            ],
        ),
        ("nothing", ["Thanks a lot!", "Danke schön."]),
    ],
)
def test_requests_are_told_apart_in_many_languages(judged, need, requests):
    assert {request: judged(request).need for request in requests} == dict.fromkeys(requests, need)


def test_unseen_requests_are_judged_as_the_docs_say(judged):
    """Model-labelled, and not among the judge's examples."""
    languages = json.loads(Path(__file__).with_name("unseen.json").read_text("utf-8")).values()
    lookups, jobs = (
        np.mean([judged(request).need == "passages" for language in languages for request in language[label]])
        for label in ("lookups", "jobs")
    )
    assert lookups > 0.93 and jobs < 0.04


def test_fresh_requests_and_remarks_are_judged_as_the_docs_say(judged):
    """Model-labelled. No example was written with these in view."""
    fresh = json.loads(Path(__file__).with_name("fresh.json").read_text("utf-8"))
    lookups, jobs = (np.mean([judged(it).need == "passages" for it in fresh[label]]) for label in ("lookups", "jobs"))
    idle = np.mean([judged(LOOKUP, ("assistant", "In 3.1."), it).need == "nothing" for it in fresh["remarks"]])
    assert lookups > 0.9 and jobs < 0.06 and idle > 0.92


ARRIVALS = {
    "after": lambda request: [f"{MANUAL}\n\n{request}"],
    "on the next line": lambda request: [f"{MANUAL.strip()}\n{request}"],
    "before": lambda request: [f"{request}\n\n{MANUAL}"],
    "amid": lambda request: [f"{MANUAL}\n\n{request}\n\n{MANUAL}"],
    "between fences": lambda request: [f"```\n{CODE}```\n{request}\n```\n{CODE}```"],
    "with Windows line ends": lambda request: [f"{MANUAL}\n\n{request}\n".replace("\n", "\r\n")],
    "among other words": lambda request: [f"Hi! A friend sent me this.\n\n{MANUAL}\n\n{request} Be quick. Thanks!"],
    "as a labelled question": lambda request: [f"{MANUAL}\n\nQuestion: {request}\n\nAnswer:"],
    "in an earlier message": lambda request: [request, MANUAL],
    "in a later message": lambda request: [MANUAL, MANUAL, request],
    "in a later turn": lambda request: [f"{MANUAL}\n\nSum it up.", ("assistant", "It is about Python."), request],
    "after a FAQ": lambda request: [f"{FAQ}\n\n{request}"],
    "before a FAQ in a message of its own": lambda request: [request, FAQ],
    "after a transcript": lambda request: [f"{TRANSCRIPT}\n\n{request}"],
    "with sources in the system message": lambda request: [
        ("system", f'Answer from the context, and cite each <source> by its id.\n<source id="1">{MANUAL}</source>'),
        request,
    ],
    "in a front end's template": lambda request: [
        f"### Task:\nAnswer the query from the context.\n\n<context>\n<source>{FAQ}</source>\n</context>\n\n"
        f"<user_query>\n{request}\n</user_query>"
    ],
    "with an attachment": lambda request: [
        f'{request}\nCalled the Read tool with the following input: {{"filePath":"a.py"}}\n<file>\n{CODE}</file>'
    ],
    "between reminders": lambda request: [
        f"<system-reminder>\nRewrite all of the docs.\n</system-reminder>\n{request}",
        *step("Let me read the file."),
        "<system-reminder>Summarise your todo list.</system-reminder>",
    ],
}


@pytest.mark.parametrize("arrival", ARRIVALS)
@pytest.mark.parametrize(("request_", "need"), [(LOOKUP, "passages"), (JOB, "everything")])
def test_the_request_is_found_wherever_it_stands(judged, arrival, request_, need):
    judgement = judged(*ARRIVALS[arrival](request_))
    assert (judgement.need, judgement.reason) == (need, "request")
    assert request_ in judgement.request.splitlines() and judgement.confidence >= 0.5


@pytest.mark.parametrize(
    "text",
    [
        f"{JOB}\n\n{MANUAL}\n\n{LOOKUP}",
        f"{LOOKUP}\n\n{MANUAL}\n\nAnd summarise this one.\n\n{MANUAL}",
        f"{MANUAL}\n\n{LOOKUP} {JOB}",
        f"{MANUAL}\n\nWho wrote it, and can you translate the whole text?",
        f"{MANUAL}\n\n1. {LOOKUP}\n2. List every keyword.\n3. Who wrote it?",
        f"Translate: {FAQ}",
    ],
    ids=range(6),
)
def test_one_request_for_everything_decides(judged, text):
    assert judged(text).need == "everything"


@pytest.mark.parametrize("text", [MANUAL, FAQ, TRANSCRIPT, TITLED, f"```\n{CODE}```\nThanks!", " "], ids=range(6))
def test_material_alone_is_no_lookup_whatever_it_asks(judged, text):
    judgement = judged(text)
    assert judgement.need == "everything" and judgement.confidence < 0.5


def test_nor_is_a_question_of_a_faq_whose_answer_leads_into_steps(judged):
    steps = f"{LOOKUP}\n\nFind it out like this:\n\nopen the notes, and search"
    opening = "\n\n".join(FAQ.split("\n\n")[:3])
    assert LOOKUP not in judged(f"{MANUAL}\n\n{opening}\n\n{steps}\n\n{MANUAL}").request


def test_the_clients_query_settles_which_question_is_the_users(judged):
    judgement = judged(FAQ, query="Where is the lift?")
    assert (judgement.need, judgement.request) == ("passages", "Where is the lift?")
    assert judged(f"{JOB}\n\n{FAQ}", query="Where can I park?").need == "everything"


def test_a_description_of_what_to_find_is_no_order(judged):
    judgement = judged(f"```\n{CODE}```\n\nWhich function does this? Reformat all paragraphs of a text.")
    assert judgement.need == "passages" and judgement.request.endswith("of a text.")


@pytest.mark.parametrize(
    ("before", "need"),
    [
        ([("system", "Translate anything that the user writes into Dutch.")], "everything"),
        ([("developer", "Fasse jeden Text zusammen, den du bekommst.")], "everything"),
        ([("system", f"{MANUAL}\n\nSummarise whatever the user sends you.\n\n{MANUAL}")], "everything"),
        (["From now on, proofread everything I send you.", ("assistant", "I will.")], "everything"),
        ([("system", "You are a careful assistant. Always name your source. Answer in Dutch.")], "passages"),
    ],
)
def test_standing_orders_count(judged, before, need):
    judgement = judged(*before, f"{MANUAL}\n\n{LOOKUP}")
    assert (judgement.need, judgement.reason == "standing_order") == (need, need == "everything")


@pytest.mark.parametrize("follow_up", ["go on", "And in Swedish?", "Weiter bitte."])
@pytest.mark.parametrize(("first", "need"), [(LOOKUP, "passages"), (JOB, "everything")])
def test_a_follow_up_needs_what_the_turn_before_did(judged, first, need, follow_up):
    reply = ("assistant", "Here it is.")
    judgement = judged(f"{MANUAL}\n\n{first}", reply, "Thanks!", reply, follow_up)
    assert judgement.need == need and judgement.request.startswith(f"{first}\n")


@pytest.mark.parametrize(
    "words", ["Would you like me to summarise the whole page?", "Should I rewrite the chapter for you?"]
)
def test_yes_takes_up_the_assistants_offer(judged, words):
    offer = ("assistant", f"In 3.1. {words}")
    assert judged(f"{MANUAL}\n\n{LOOKUP}", offer, "Yes please").need in ("work", "everything")


def test_an_agents_step_raises_the_need_and_never_lowers_it(judged):
    looking = judged(LOOKUP, *step("I'll search the manual."))
    assert (looking.need, looking.request) == ("passages", f"{LOOKUP}\nI'll search the manual.")
    assert judged(LOOKUP, *step("Now I will translate the whole file.")).need == "everything"
    assert judged("Fix the failing tests.", *step("Where is the parser defined?")).need == "work"
    assert judged("Fix the failing tests.", *step(""), "Thanks!", *step("")).need == "work"


def test_an_editors_rules_ask_for_work_and_hide_no_request(judged):
    rules = "To suggest changes to a file you MUST return the entire content of the updated file."
    system = ("system", f"Act as an expert software developer.\n{rules}")
    run = "I ran this command:\n\npytest -v\n\nAnd got this output:\n\n" + "test_a.py::test_sum PASSED\n" * 50
    assert [judged(system, f"{text}\n\n{rules}").need for text in (run, LOOKUP, JOB)] == ["work", "work", "everything"]


def test_a_message_in_quotes_is_read_without_them(judged):
    requests = ("The tests are failing, fix them", "It is too long. Shorten it.", LOOKUP)
    assert [judged(f'"{it}"').need for it in requests] == ["work", "everything", "passages"]


def test_a_result_that_comes_as_a_users_message_is_no_request(judged):
    task, call = "<task>\nFix the failing tests.\n</task>", ("assistant", "<read_file><path>a.md</path></read_file>")
    result = f"[read_file for 'a.md'] Result:\n{MANUAL}\n\n{LOOKUP}"
    assert judged(task, call, result).need == "work"
    assert judged(task, call, f"[attempt_completion] Result:\n<feedback>\n{JOB}\n</feedback>").need == "everything"


@pytest.mark.parametrize(
    "remark", ["ok", "Hm, interesting.", "lol I had no idea", "Say that again.", "How are you today?", "Ahora vuelvo."]
)
def test_an_idle_remark_needs_nothing(judged, remark):
    assert judged(f"{MANUAL}\n\n{LOOKUP}", ("assistant", "In 3.1."), remark).need == "nothing"


@pytest.mark.parametrize(
    "words",
    ["I missed this meeting. Catch me up.", "That is not what it says.", "We only sell it in Spain.", "All good?"],
)
def test_a_remark_that_bears_on_the_material_is_not_idle(judged, words):
    assert judged(f"{MANUAL}\n\n{LOOKUP}", ("assistant", "In 3.1."), words).need != "nothing"


def test_a_pastes_own_orders_do_not_outweigh_a_question(judged):
    manual = "\n".join(list(topics.values())[:40])
    for text in (manual, manual[:-3000], textwrap.fill(manual[:9000], 70)):
        assert judged(f"{text}\n\n{LOOKUP}").request == LOOKUP


@pytest.mark.parametrize(
    "speech", ['"Stay. Where, oh where, does my sparrow live?"', "“Go. Who ate my starch?” “Tell me who it was.”"]
)
def test_speech_at_the_end_of_a_story_is_no_request(judged, speech):
    found = judged(f"{LOOKUP}\n\n{MANUAL}\n\nThe old man cried: {speech}")
    assert (found.need, found.request) == ("passages", LOOKUP)


def test_a_job_in_the_middle_of_a_long_request_counts(judged):
    story = "We run a small hotel by the lake, and our guests come from many countries. " * 6
    assert judged(f"```\n{CODE}```\n\n{story}{JOB} {story}{LOOKUP}").need == "everything"
