import re
import sys

import pytest

import luce_server.main
import pflash_tools.main
from pflash.config.settings import TABLE

COMMANDS = ["luce_server", "pflash bench", "pflash plan"]


@pytest.fixture
def printed(monkeypatch, capsys):
    def run(command):
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setattr(sys, "argv", command.split())
        with pytest.raises(SystemExit, match=r"^0$"):
            (pflash_tools.main if command.startswith("pflash") else luce_server.main).main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_says_where_the_rest_is(printed, command):
    text = printed(f"{command} --help")
    assert len(text.splitlines()) <= 66
    assert all(words in text for words in ("\ncompression:\n", "--pflash on|off", "--max-ctx N", "--help-all"))
    assert "--fp8-scales" not in text and "PFLASH_" not in text


@pytest.mark.parametrize("command", COMMANDS)
def test_help_all_has_every_flag_and_variable(printed, command):
    text = printed(f"{command} --help-all")
    assert {name for entry in TABLE.values() for name in entry.names} <= set(re.findall(r"[\w-]+", text))
    assert all(entry.help in " ".join(text.split()) for entry in TABLE.values())
