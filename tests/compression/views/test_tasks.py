"""An agent never loses its task, and only a real write makes a file's text stale."""

import pytest

from pflash.compression.views.calls import PastCall
from support.talks import Talk, document, wish

TASK = document(150, "rule")
CODE = document(150, "code")


def after_an_edit(message, context=10**6):
    talk = Talk(context)
    talk.ask(message)
    talk.call("edit_file", {"path": "src/app.py"}, "ok")
    return talk


@pytest.mark.parametrize(
    "opening", ["Please refactor app.py by these rules.", "Rewrite app.py:", "## app.py", "Here is what app.py needs:"]
)
def test_a_task_that_mentions_a_written_file_is_recalled(opening):
    served = after_an_edit(f"{opening}\n{TASK}\n\nGo.").ask(wish("rule90"))
    assert "of rule90;" in served and "user message (before app.py changed), lines" in served


@pytest.mark.parametrize(
    "paste",
    ["Here's my `src/app.py`:\n```py\n{}\n```", "app.py\r\n```\r\n{}\r\n```", '<file path="app.py">\n{}\n</file>'],
)
def test_of_a_task_with_a_pasted_file_only_the_file_goes_stale(paste):
    served = after_an_edit(f"{paste.format(CODE)}\n{TASK}\n\nGo.").ask(wish("rule90", "code90"))
    assert "of rule90;" in served and "of code" not in served


def test_repaging_does_not_empty_the_task():
    talk = after_an_edit(f"Fix app.py.\n{TASK}\n\nGo.", context=3000)
    while not talk.report["reset"]:
        talk.call("fetch", {}, document(30, f"page{len(talk.messages)}_"), thought=wish("rule90"))
    assert "of rule90;" in talk.served(0)


@pytest.mark.parametrize("context", [10**6, 4000])
def test_a_task_below_the_threshold_stays_whole_in_a_history_that_is_paged(context):
    task = f"Fix app.py.\n{document(35, 'rule')}"
    talk = Talk(context).add("user", task).add_call("edit_file", {"path": "app.py"}, "ok")
    for number in range(30):
        talk.add_call("fetch", {"page": number}, document(35, f"page{number}_"))
    talk.send()
    assert talk.served(0).startswith(task) and talk.report["regions"]


@pytest.mark.parametrize(
    ("line", "is_stale"),
    [
        ("Please change app.py soon.", False),
        ("src/app.py:3: x = 1", True),
        ("+++ b/app.py", True),
        ('File "app.py"', True),
    ],
)
def test_a_result_is_stale_if_it_shows_the_file_and_not_if_it_speaks_of_it(line, is_stale):
    talk = Talk().add("user", "Go.")
    talk.call("lookup", {}, f"{line}\n{TASK}")
    talk.call("edit_file", {"path": "app.py"}, "ok")
    assert ("of rule90;" in talk.ask(wish("rule90"))) != is_stale


@pytest.mark.parametrize(
    ("command", "written"),
    [
        *((text, "") for text in ("python app.py", "python3.12 -u src/app.py --port 1", "cd src && ./app.py")),
        *((text, "") for text in ("uv run python app.py 2>&1 | tail", "X=1 timeout 5 node app.js", "go run main.go")),
        *((text, "") for text in ("python -m pytest app.py", "cat app.py 2>/dev/null", 'grep "a|b" app.py')),
        *((text, "") for text in ("git add app.py", "mypy app.py", ".venv/bin/python app.py &>/dev/null")),
        ("python app.py > out.txt", "out.txt"),
        ("python format.py app.py", "app.py"),
        ("python -m black app.py", "app.py"),
        ("python app.py; sed -i s/a/b/ app.py", "app.py"),
        ("""python -c "open('app.py', 'w')" """, "app.py"),
        ("python - <<EOF\nopen('app.py', 'w')\nEOF", "app.py"),
        ("cat new.py >> app.py", "app.py"),
        ("echo x | tee app.py", "app.py"),
        ("perl -pi -e s/a/b/ app.py", "app.py"),
        ("git checkout app.py", "app.py"),
    ],
)
def test_what_a_shell_command_may_write(command, written):
    call = PastCall("id", "Bash", {"command": command, "description": "Try other.py"})
    assert call.written == set(written.split())
