"""Front ends fill the time of day into their system prompt, where it would empty the cache with every request."""

import re
from dataclasses import replace

from pflash.prompt.chat import Chat, Message

_LINE = re.compile(
    r"^[-*# ]{0,6}(?:the )?(?:current|today's) (?:local )?(?:date|time)"
    r"[\w &/()*]{0,20}(?::| is ).{0,60}\d:\d\d.{0,40}$",
    re.I | re.M,
)
_IN_ITS_PLACE = "The current time is given after the latest message."
_LONGEST_TEXT = 1 << 22  # no system prompt is longer


def without_clock(chat: Chat) -> tuple[Chat, Message | None]:
    """Also gives the line, as a system message that is to follow the chat."""
    for index, message in enumerate(chat.messages):
        if message.role not in ("system", "developer"):
            break
        found = _LINE.search(message.text, 0, _LONGEST_TEXT)
        if found and not _is_quoted(message.text, found):
            rest = message.with_text(message.text[: found.start()] + _IN_ITS_PLACE + message.text[found.end() :])
            messages = (*chat.messages[:index], rest, *chat.messages[index + 1 :])
            line = found[0].strip()
            return replace(chat, messages=messages), Message("system", line, {"role": "system", "content": line})
    return chat, None


def _is_quoted(text: str, line: re.Match[str]) -> bool:
    """Several such lines are a log, or examples."""
    before = text[: line.start()]
    is_inside = before.count("```") % 2 or before.rfind("<source") > before.rfind("</source>")
    return bool(is_inside or _LINE.search(text, line.end(), _LONGEST_TEXT))
