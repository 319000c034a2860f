"""The oldest images give way to a marker when the context is full."""

from dataclasses import replace

from pflash.compression.views.markers import SEAM_TOKENS
from pflash.compression.views.room import Room
from pflash.config.settings import Settings
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.chat import Chat, no_longer_shown
from pflash.prompt.images import MARKS
from pflash.prompt.pins import droppable_messages, droppable_spans
from pflash.prompt.prompt import Prompt

_MARKER = no_longer_shown("image")


def without_old_images(chat: Chat, raw: Prompt, tokenizer: Tokenizer, room: Room, settings: Settings | None) -> Chat:
    """The same chat if all may stay. With `settings`, text can be shortened, and images keep half of the free room.

    They go in batches of a quarter of the context, since the text after a new marker has to be prefilled again.
    """
    excess = len(raw) - room.comfortable_prompt_tokens
    if settings and excess > 0:
        text = sum(it.size for span in droppable_messages(raw, settings) for it in droppable_spans(raw, span))
        images = sum(len(image.tokens) for _, image in raw.images)
        unpinned_room = text + images - excess
        excess = min(excess, images - unpinned_room // 2)
    batch, marker_tokens = max(1, room.context // 4), len(tokenizer.encode(_MARKER)[0]) + SEAM_TOKENS
    wanted, gone = -(-excess // batch) * batch, set[str]()
    for mark, is_old in _candidates(chat):
        if (wanted if is_old else excess) <= 0:
            break
        saved = max(0, len(chat.images[mark].tokens) - marker_tokens)
        wanted, excess = wanted - saved, excess - saved
        gone.add(mark)
    if not gone:
        return chat
    texts = (MARKS.sub(lambda it: _MARKER if it[0] in gone else it[0], message.text) for message in chat.messages)
    messages = tuple(message.with_text(text) for message, text in zip(chat.messages, texts, strict=True))
    return replace(chat, messages=messages, images={mark: it for mark, it in chat.images.items() if mark not in gone})


def _candidates(chat: Chat) -> list[tuple[str, bool]]:
    """The oldest first, each with whether it may go merely to fill a batch. What the user has just shown stays, and so
    does the last of the newest results' images."""
    replied = max((at for at, message in enumerate(chat.messages) if message.role == "assistant"), default=0)
    old = [mark for message in chat.messages[:replied] for mark in chat.marks_in(message)]
    new = [mark for message in chat.messages[replied:] if message.role == "tool" for mark in chat.marks_in(message)]
    has_newer = len(old) < len(chat.images)
    return [(mark, has_newer or mark != old[-1]) for mark in old] + [(mark, False) for mark in new[:-1]]
