"""Items of Responses that only OpenAI's own service makes. None of them vanishes from a history."""

import pytest

from support.prompts import conversation
from support.scripted import RESPONSES_TOOLS

ASKED, AGAIN = conversation("user", "Look it up.", "user", "And now?")
SHELL = {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls src"]}}
LISTING = [{"stdout": "main.py", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]


@pytest.mark.parametrize(
    ("items", "shown"),
    [
        ([{"type": "compaction", "encrypted_content": "SECRET"}], ["|user\n[Earlier messages are missing"]),
        ([{"type": "web_search_call", "id": "SECRET", "action": {"query": "tides"}}], ["web_search_call", "tides"]),
        ([{"type": "mcp_call", "name": "dice", "arguments": "{}", "output": "seven"}], ["dice", "seven"]),
        ([{"type": "mcp_list_tools", "tools": [{"name": "dice", "input_schema": {}}]}], ["dice"]),
        ([{"type": "image_generation_call", "result": "SECRET"}], ["image omitted"]),
        ([{"type": "agent_message", "content": [{"type": "input_text", "text": "It is done."}]}], ["It is done."]),
        (
            [SHELL, {"type": "shell_call_output", "call_id": "a", "output": LISTING}],
            ["<function=shell>", "ls src", "<tool_response>", "main.py"],
        ),
        (
            [SHELL | {"type": "local_shell_call"}, {"type": "function_call_output", "call_id": "a", "output": "a.py"}],
            ["<function=local_shell>", "<tool_response>\na.py"],
        ),
        ([{"type": "function_call_output", "name": None, "output": {"content": "an object"}}], ["an object"]),
        ([{"type": "tool_search_output", "call_id": "a", "tools": RESPONSES_TOOLS}], ["<tools>", "weather"]),
    ],
    ids=lambda value: value[0]["type"] if isinstance(value[0], dict) else "",
)
def test_it_is_shown_or_marked(scripted, items, shown):
    server = scripted("qwen3_8_v2")
    status, reply = server.send("/v1/responses", {"input": [ASKED, *items, AGAIN], "max_output_tokens": 1})
    assert status == 200, reply
    assert [text for text in (*shown, "SECRET") if text in server.prompts[-1]] == shown
