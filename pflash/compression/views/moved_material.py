"""Some front ends wrap a document around the newest question, and send the earlier questions bare.

Putting the document back where it first stood makes the conversation one that only grows, so nothing is scored or
prefilled twice. Every byte that is put back is also in the request.
"""

from collections.abc import Iterable
from dataclasses import replace

from pflash.compression.views.view import Paste
from pflash.prompt.chat import Chat


def with_material_put_back(chat: Chat, pastes: Iterable[Paste]) -> Chat:
    users = [index for index, message in enumerate(chat.messages) if message.role == "user"]
    earlier = set(users[:-1])
    for paste in pastes:
        if paste.message in earlier and 4 * len(chat.messages[users[-1]].text) > len(paste.text):
            asked_before, wrapped_now = (chat.messages[index].text for index in (paste.message, users[-1]))
            if question := _new_question(paste.text, asked_before, wrapped_now):
                messages = list(chat.messages)
                messages[paste.message] = messages[paste.message].with_text(paste.text)
                messages[users[-1]] = messages[users[-1]].with_text(question)
                return replace(chat, messages=tuple(messages))
    return chat


def _new_question(wrapped_before: str, question_before: str, wrapped_now: str) -> str | None:
    """What stands in `wrapped_now` where the earlier question stood, if all around it is the same."""
    if not question_before or 2 * len(question_before) > len(wrapped_before):
        return None
    for parts in (
        wrapped_before.rsplit(question_before, 1),
        wrapped_before.split(question_before, 1),
        wrapped_before.split(question_before),
    ):
        if len(parts) > 1:
            size = (len(wrapped_now) - sum(map(len, parts))) // (len(parts) - 1)
            question = wrapped_now[len(parts[0]) :][: max(0, size)]
            if question and question.join(parts) == wrapped_now:
                return question
    return None
