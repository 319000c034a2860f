"""The markup around reasoning and calls. A vocabulary may have a reserved token for each of these tags."""

THINK, END_THINK, CALL, END_CALL = TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
