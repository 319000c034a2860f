"""Takes out of a message what fences and tags mark as material, or as a front end's own words."""

import re
from functools import lru_cache

SEPARATOR = b"\n\n---\n\n"

# Tildes without a language may underline a heading.
_OPENING = re.compile(
    rb"\n {0,3}(?:(`{3,}(?!`)|~{3,9}(?= ?\w))[^\n`]*(?=\n)|<([A-Za-z][\w-]{0,40})(?: [^<>\n]{0,400})?>)"
)
_CLOSING = re.compile(rb"</[\w-]{1,41}>")
_REMINDER = re.compile(rb"system.reminder|environment_(?:details|context)|ide_\w+", re.IGNORECASE)
_OWN_WORDS = re.compile(rb"query|question|task|request|instruction|message|prompt|feedback|^answer$", re.IGNORECASE)
_RESULT = re.compile(rb"\s*(?:\[\w+(?: for [^\n]{1,2000})?\] Result:|<(?:tool_response|tool_result|function_results)>)")
_REPLY = re.compile(rb"<(?:feedback|answer|user_message|task)>")
_MOST_OPENINGS = 2000


def is_tool_result(text: bytes) -> bool:
    """Cline, and other clients that write calls as text, send a result as a user's message. It may hold a reply."""
    return bool(_RESULT.match(text)) and not _REPLY.search(text)


@lru_cache(maxsize=1)  # finding the latest turn asks, and then reading it does
def outside_enclosures(text: bytes) -> tuple[bytes, bool]:
    """With a separator in the place of each, and whether any held material. What is never closed encloses nothing."""
    text = b"\n" + text.replace(b"\r\n", b"\n")
    pieces, begin, at, unclosed, has_material = [], 0, 0, set(), False
    closings = set(_CLOSING.findall(text))
    for _ in range(_MOST_OPENINGS):
        if not (opening := _OPENING.search(text, at)):
            break
        fence, name = opening.groups(b"")
        closing, at = b"\n" + fence if fence else b"</" + name + b">", opening.end()
        if closing in unclosed or not (fence or closing in closings) or (end := text.find(closing, at)) < 0:
            unclosed.add(closing)
            continue
        pieces.append(text[begin : opening.start()])
        if _OWN_WORDS.search(name):
            pieces.append(text[at:end])
        else:
            has_material |= not _REMINDER.fullmatch(name)
        begin = at = end + len(closing)
    pieces.append(text[begin:])
    return SEPARATOR.join(piece.rstrip().lstrip(b"\n") for piece in pieces if piece.strip()), has_material
