"""The markup around reasoning and calls. A vocabulary may have a reserved token for each tag."""

from typing import NamedTuple


class ThinkingTags(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # always follows the opening tag
    gap: str = ""  # stands between the closing tag and the text


class CallTags(NamedTuple):
    opening: str
    closing: str


THINKING = ThinkingTags("<think>", "</think>", gap="\n\n")
CALL, END_CALL = CALLS = CallTags("<tool_call>", "</tool_call>")

# Gemma 4's
CHANNEL = ThinkingTags("<|channel>", "<channel|>", label="thought\n")
GEMMA_CALLS = CallTags("<|tool_call>", "<tool_call|>")
CALL_LABEL, STRING_MARK = "call:", '<|"|>'
