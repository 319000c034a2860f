import base64
import difflib
import inspect
import json
import random
import textwrap

import pytest

from pflash.compression.material import Origin
from pflash.compression.views.tool_history import ToolHistory
from pflash.prompt.chat import parse_chat
from support.material import ARRIVALS, TOOL, USERS, checked_parts, invoices, is_whole, prose, shown, with_arrivals

ASK = "What does dedent do with tabs?"
CODE = inspect.getsource(textwrap)
RULES = "# Releasing\n\n" + prose(3) + "\n```\nmake dist\n```\n\n" + prose(3, seed=1)
USER = Origin()


def origin_of(*messages, tools=()):
    chat = parse_chat(list(messages), [{"type": "function", "function": {"name": name}} for name in tools])
    last = len(messages) - 1
    return Origin.of(chat, last, ToolHistory(chat).answered.get(last))


def result_of(name, /, tools=(), **arguments):
    call = {"id": "1", "function": {"name": name, "arguments": json.dumps(arguments)}}
    result = {"role": "tool", "tool_call_id": "1", "content": ""}
    return origin_of({"role": "assistant", "tool_calls": [call]}, result, tools=tools)


def scored_share(text, origin=USER):
    found = checked_parts(text, ASK, "passages", origin)
    return sum(part.span.size for part in found if part.fate == "scored") / len(text.encode())


TEXTS = {"code": CODE, "prose": prose(20), "wrapped": textwrap.fill(prose(20)) + "\n"}
TEXTS["chinese"] = "他们在河边的小镇住了很久。\n\n" * 400


@pytest.mark.parametrize(("name", "arrival"), with_arrivals(TEXTS))
def test_prose_and_code_go_to_the_scorer_only_for_a_lookup(name, arrival):
    sent = ARRIVALS[arrival](TEXTS[name])
    assert scored_share(sent) > 0.9
    assert is_whole(sent, ASK, "work") and is_whole(sent, ASK, "everything")


@pytest.mark.parametrize(
    "origin",
    [
        result_of("skill", name="release"),
        result_of("fetch_rules", rule_names=["release"]),
        result_of("Read", file_path="/repo/CLAUDE.md"),
        result_of("read_file", path="C:\\repo\\.cursor\\rules\\release.mdc"),
        result_of("read", filePath=".claude/skills/release/reference.md"),
        result_of("bash", command="cat .cursorrules"),
        result_of("bash", command="cd repo && find . -name AGENTS.md -exec cat {} +"),
    ],
)
def test_what_a_call_for_rules_returns_is_whole(origin):
    assert is_whole(RULES, ASK, origin=origin)


@pytest.mark.parametrize(
    "form",
    [
        '<document index="{at}">\n<source>{at}.txt</source>\n<content>\n{text}.\n</content>\n</document>\n',
        "{text}.\n\n---\n\n",
        "Record {at}: the code of the locker is {at}7.\n",
        '"It is number {at}," she said.\n\n',
        "L'homme qu'elle n'a jamais vu s'est approché d'un arbre. ",
    ],
)
def test_prose_in_a_regular_shape_is_still_prose(form):
    assert scored_share("".join(form.format(at=at, text=prose(1, at)[:400]) for at in range(200))) > 0.85


def test_a_box_of_stars_around_sentences_is_no_table():
    box = "".join(f"*  {line:70}*\n" for line in textwrap.wrap(prose(3), 66))
    assert scored_share(f"{prose(2)}\n{box}\n{prose(2)}", TOOL) == 1


def test_the_same_text_from_another_call_is_scored():
    assert scored_share(RULES, result_of("read", filePath="docs/history.md")) == 1


@pytest.mark.parametrize(
    "form",
    [
        "<system-reminder>\n{}</system-reminder>",
        '<skill_content name="release">\n{}</skill_content>',
        "Base directory for this skill: /skills/release\n\n{}",
        "---\nname: release\ndescription: Makes a release\n---\n{}",
        "---\nglobs: '*.py'\nalwaysApply: true\n---\n{}",
        "Contents of /repo/CLAUDE.md (project instructions):\n\n{}",
        "Instructions from: /repo/AGENTS.md\n{}",
        "# AGENTS.md instructions for /repo\n\n{}",
        "Hier ist unsere AGENTS.md:\n\n```\n{}```",
        '<file_content path=".clinerules">\n{}</file_content>',
        "==> .github/copilot-instructions.md <==\n{}",
    ],
)
@pytest.mark.parametrize("arrival", ["cat -n", "json"])
def test_rules_are_known_by_their_wrapper_and_end_at_the_next_file(form, arrival):
    sent = ARRIVALS[arrival](form.format(RULES) + f'\n\n<file path="textwrap.py">\n{CODE}</file>\n')
    served = shown(sent, ASK, "passages")
    assert all(line in served for line in RULES.splitlines()) and "def dedent" not in served


@pytest.mark.parametrize(
    "form", ["```\n{}```", "<document>\n{}</document>", '"""\n{}"""', "-----\n{}-----", "=== notes.txt ===\n{}"]
)
@pytest.mark.parametrize("material", [CODE, prose(12)], ids=["code", "prose"])
def test_the_users_own_sentences_around_files_stay(form, material):
    said = ["Zwei Dateien folgen.", "Die zweite ist älter, also gilt im Zweifel die erste.", "Antworte kurz.", ASK]
    text = "\n\n".join([said[0], form.format(material), said[1], form.format(material), *said[2:]])
    served = shown(text, ASK, "passages", USER)
    assert all(sentence in served for sentence in said) and len(served) < len(text) / 5


def test_a_sentence_between_bare_source_files_stays():
    said = "The next one is the old version, ignore its defaults."
    assert said in shown(f"{CODE}\n{said}\n\n{CODE}\n{ASK}", ASK, "passages", USER)


AIDER = "I have *added these files to the chat* so you can go ahead and edit them.\n\ntextwrap.py\n```\n{}```\n"
OPENCODE = 'Called the Read tool with the following input: {{"filePath":"/r/textwrap.py"}}\n<file>\n{}</file>'


@pytest.mark.parametrize(
    ("system", "tools", "form"),
    [
        ("To suggest changes you MUST return the entire content of the updated file.", (), AIDER),
        ("Describe each change with a *SEARCH/REPLACE block*.", (), AIDER),
        ("Act as an expert architect.", (), AIDER),
        ("You are opencode.", ("read", "edit"), OPENCODE),
        ("Usage: <write_to_file>", (), '<file_content path="textwrap.py">\n{}</file_content>'),
        ("Usage: <replace_in_file>", (), "[read_file for 'textwrap.py'] Result:\n{}"),
    ],
)
def test_a_file_that_may_be_edited_is_whole_even_for_a_question(system, tools, form):
    text = form.format(CODE)
    origin = origin_of({"role": "system", "content": system}, {"role": "user", "content": text}, tools=tools)
    assert is_whole(text, ASK, origin=origin)


def test_so_are_many_small_files():
    text = "".join(f"part_{at}.py\n```\n{CODE[400 * at : 400 * at + 400]}\n```\n" for at in range(30))
    assert is_whole(text, ASK, origin=Origin(may_be_edited=True))


def test_a_file_that_nothing_can_edit_is_scored():
    text = OPENCODE.format(CODE)
    assert scored_share(text, origin_of({"role": "user", "content": text}, tools=["search"])) > 0.9


OLD = CODE.splitlines(True)
NEW = [line.replace("width", "breadth") for line in OLD]
UNIFIED = "".join(difflib.unified_diff(OLD, NEW, "a/textwrap.py", "b/textwrap.py"))
GIT = "diff --git a/textwrap.py b/textwrap.py\nindex 1a2b3c4..5d6e7f8 100644\n" + UNIFIED
DIFFS = {
    "unified": UNIFIED,
    "context": "".join(difflib.context_diff(OLD, NEW, "old.py", "new.py")),
    "log": f"commit {'ab12' * 10}\nAuthor: A <a@example.org>\n\n{textwrap.indent(prose(9), '    ')}\n{GIT}" * 2,
    "mail": f"From {'ab12' * 10} Mon Sep 17 00:00:00 2001\nSubject: [PATCH] Rename\n\n{prose(9)}---\n{GIT}",
    "quoted": textwrap.indent(GIT, "> "),
    "no header": "".join(line for line in UNIFIED.splitlines(True)[2:] if not line.startswith("@@")),
    "of a log": "@@ -1,99 +1,99 @@\n" + "".join(f"+10:00:{at % 60:02} INFO job {at} done\n" for at in range(99)),
}


@pytest.mark.parametrize(("name", "arrival"), with_arrivals(DIFFS))
def test_a_diff_is_whole(name, arrival):
    served = shown(ARRIVALS[arrival](DIFFS[name]), ASK, "passages")
    for line in DIFFS[name].splitlines():
        assert (json.dumps(line)[1:-1] if arrival == "json" else line) in served


def lines_of(form, count=150):
    return "".join(form.format(at=at, user=USERS[at % 10], far=at * 37 % 900) + "\n" for at in range(count))


@pytest.mark.parametrize(
    "text",
    [
        lines_of("src/{user}.py:{far}:    return load(path, retries=3)"),
        lines_of("src/{user}/module_{at}.py"),
        lines_of("│   ├── {user} notes {at}.md"),
        lines_of("[{user}]\n# How long to wait for an answer\ntimeout = {far}\nhost = {user} and others"),
        lines_of("{user}:\n  image: {user}:1.{at}\n  restart: on failure"),
        lines_of("Name: {user}\nRoom: {far}\n"),
        lines_of("\tat org.shop.Cart.add{at}(Cart.java:{far})"),
        lines_of("- {user} {user}son"),
        base64.encodebytes(random.Random(0).randbytes(6000)).decode(),
        base64.b64encode(random.Random(0).randbytes(6000)).decode(),
        json.dumps({row["id"]: row for row in invoices()}, indent=2),
        json.dumps([list(row.values()) for row in invoices()]),
        repr(invoices()),
    ],
    ids=lambda text: repr(text[:24]),
)
def test_what_is_neither_prose_nor_code_is_whole(text):
    assert is_whole(text, "Where is the limit set?")


def test_only_the_sources_of_a_system_message_are_material():
    text = f'Answer from these.\n<source id="1">{prose(9)}</source>\nBe brief.'
    assert shown(text, ASK, "passages", Origin("system")) == 'Answer from these.\n<source id="1"></source>\nBe brief.'


def test_each_string_of_a_json_result_is_material_of_its_own_kind():
    log = lines_of("10:00:00 INFO job {at} done")
    text = json.dumps({"out": log, "err": log, "page": prose(9), "diff": GIT, "code": 7})
    found = checked_parts(text, "Which job failed?", "passages")
    assert [part.kind for part in found if part.fate != "needed"] == ["log", "log", "prose"]
    kept = "".join(text[slice(*part.span)] for part in found if part.fate == "needed")
    assert json.loads(kept).items() >= {"diff": GIT, "code": 7}.items()


PIECES = ["\n", "\r", "\r\n", "\x1b[0m", "\ufeff", "é", "😀", '"', "```", "<a>", "</a>", " ", "\t", ",", "|", "1", "@@"]
PIECES += ["[", '{"a":1}', "- a: 1", "10:00:00 INFO a", "a PASSED", "+a", "AGENTS.md:", "a,b", "Globex", "\\", "a  b"]


def test_parts_cover_any_text_and_are_cut_between_characters():
    draw = random.Random(0)
    for _ in range(150):
        lines = ["".join(draw.choices(PIECES, k=draw.randrange(6))) for _ in range(draw.randrange(7))]
        text = "".join(draw.choice([line, f"{line}\n" * 12]) for line in lines)
        text = draw.choice([text, json.dumps(text)])
        need, origin = draw.choice(["passages", "work"]), draw.choice([USER, TOOL])
        for part in checked_parts(text, "What is b for Globex?", need, origin):
            piece = text.encode()[slice(*part.span)].decode()
            if text.startswith('"') and text.isascii() and "\n" not in text and len(text) > 300:
                assert part.reason == "wrapper" or json.loads(f'"{piece}"')


def test_a_long_text_has_no_more_of_the_users_words_than_a_short_one():
    section = "How part {0} is put together\n\n" + textwrap.indent(textwrap.fill(prose(1)), "    ") + "\n\n"
    assert len(shown("".join(map(section.format, range(400))) + ASK, ASK, "passages", USER)) < 2000


@pytest.mark.parametrize(
    ("opening", "stays"),
    [
        ("The mill on the river was built in 1820. " * 9, False),
        ("We are buying the mill on the river. " * 9, True),
        ("Die Mühle am Fluss soll verkauft werden. " * 9, True),
    ],
)
def test_an_opening_paragraph_stays_unless_it_is_plainly_material(opening, stays):
    assert (opening in shown(f"{opening}\n\n{prose(12)}\n{ASK}", ASK, "passages", USER)) == stays


def test_code_that_mentions_a_rule_file_is_no_instruction():
    assert scored_share(f'{CODE}\nif found:\n    if name == "AGENTS.md":\n        pass\n{CODE}') > 0.9


@pytest.mark.parametrize("said", ["The one above is outdated.", "请用中文回答", "ignore anything before 1999"])
@pytest.mark.parametrize("form", ["{}\n", "```\n{}\n```", "```\n{}```"])
def test_a_remark_between_two_texts_stays_with_their_fences(form, said):
    text = form.format("The Mill\n\n" + ("She went down to the river.\n\n" * 9 + prose(4)) * 4 + "The end.")
    served = shown(f"{text}\n\n{said}\n\n{text}\n\n{ASK}", ASK, "passages", USER)
    assert said in served and len(served) < len(text) / 4
    assert served.count("```") >= 3 * ("```" in form)


def test_a_program_s_options_are_a_listing():
    text = "".join(
        f" -{chr(97 + at % 26)}, --flag-{at} <file> Read the settings of a peer from it\n" for at in range(80)
    )
    assert is_whole(text, "How do I skip the check?")
