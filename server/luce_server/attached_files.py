"""Puts the text of a request's PDFs and text files where they were attached, and its images if the model reads them."""

import codecs
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from luce_server.exchange import Request
from luce_server.protocols.attachments import just_shown, unread_attachment
from pflash.errors import RequestError
from pflash.prompt.chat import ATTACHMENTS, Message, as_json, text_part
from pflash.prompt.documents import file_text, framed_file
from pflash.prompt.image_reader import ImageReader
from pflash.prompt.images import Image, free_marks
from pflash.prompt.sent_file import SentFile
from pflash.runtime.cancellation import Cancellation

_ADVICE = "save it as UTF-8 text, and send that in base64"
_MOST_SECONDS = 60  # after which no further file of a request is begun
_Part = dict[str, Any]


def has_files(request: Request) -> bool:
    return any(_file_in(part) is not None for message in request.chat.messages for part in message.attachments)


def with_files_read(
    request: Request, reader: ImageReader | None, is_forwarded: bool, cancellation: Cancellation
) -> Request:
    """What the user has just shown must be readable. Anything else becomes a note, or one bad file in the history
    would end a conversation. For an upstream it stays an attachment, since that may be able to read it."""
    deadline, shown, problems = time.monotonic() + _MOST_SECONDS, just_shown(request.chat.messages), list[str]()

    def as_text(part: _Part, is_shown: bool) -> _Part:
        if (file := _file_in(part)) is None or (reader and _image_in(part)):
            return part
        if time.monotonic() > deadline:
            raise RequestError(f"the files could not be read within the limit of {_MOST_SECONDS} seconds; send fewer")
        name = given[-200:] if isinstance(given := file.get("filename"), str) and given.strip() else "attachment"
        try:
            return text_part(framed_file(name, _text_of(name, file, cancellation)))
        except RequestError as error:
            if is_shown and not is_forwarded:
                raise
            problems.extend([str(error)] * is_shown)
            return part if is_forwarded else text_part(f"[file omitted: {error}]")

    def read(message: Message) -> Message:
        parts = message.parts() if message.attachments else []
        texts = [as_text(part, message is shown) for part in parts]
        return message if texts == parts else message.with_parts(texts)

    messages = tuple(map(read, request.chat.messages))
    request = replace(request, chat=replace(request.chat, messages=messages))
    if reader:
        return _with_images_read(request, reader, cancellation)
    return replace(request, needs_vision=problems[0] if problems else unread_attachment(messages))


def _with_images_read(request: Request, reader: ImageReader, cancellation: Cancellation) -> Request:
    chat, shown = request.chat, just_shown(request.chat.messages)
    readable = (part for it in chat.messages if it.role in ("user", "tool") for part in it.attachments)
    sent = {id(part): image for part in readable if (image := _image_in(part))}
    newest = [id(part) for part in shown.attachments] if shown else []
    names = {part: f"image {number} of the newest user message" for number, part in enumerate(newest, 1)}
    for part in shown.attachments if shown else ():
        if (image := sent.get(id(part))) is None:
            kind = ATTACHMENTS[part["type"]]
            raise RequestError(f"the newest user message has {kind} content, which the model cannot read")
        if request.checks_image_types and image.image_type not in (None, image.label):
            raise RequestError(f"{names[id(part)]} is labelled {image.label!r}, but its data is {image.image_type}")
    found = dict(zip(sent, reader.read(list(sent.values()), cancellation), strict=True))
    for key in newest:
        if isinstance(found[key], str):
            raise RequestError(f"{names[key]} {found[key]}")

    marks, images = free_marks(_client_text(request)), dict[str, Image]()

    def pieces(message: Message) -> Iterator[tuple[bool, str]]:
        """Each with whether it is an image."""
        for part in message.parts():
            if part["type"] == "text":
                yield False, part["text"]
            elif isinstance(image := found.get(id(part), "cannot be read by this model here"), str):
                yield False, f"[{ATTACHMENTS[part['type']]} omitted: it {image}]"
            else:
                images[mark := next(marks)] = image
                yield True, mark

    def marked(message: Message) -> Message:
        runs = groupby(pieces(message), lambda piece: piece[0])
        texts = [("" if are_images else "\n").join(text for _, text in run) for are_images, run in runs]
        return message.with_parts([text_part("".join(map(str.strip, texts) if reader.trims_text else texts))])

    messages = tuple(marked(message) if message.attachments else message for message in chat.messages)
    return replace(request, chat=replace(chat, messages=messages, images=images), needs_vision=None)


def _client_text(request: Request) -> str:
    chat = request.chat
    messages = [message.original for message in (*chat.messages, request.continued) if message]
    return as_json([messages, chat.tools, dict(chat.template_options)])


def _image_in(part: _Part) -> SentFile | None:
    """Some clients send an image as a file."""
    if (file := _file_in(part)) is not None:
        image = SentFile.of(file.get("file_data"))
        return image if image.image_type else None
    return SentFile.of(_url_in(part)) if part["type"] == "image_url" else None


def _file_in(part: _Part) -> _Part | None:
    """Some clients send a PDF as an image's URL."""
    if part["type"] == "file":
        return fields if isinstance(fields := part.get("file"), dict) else {}
    is_pdf = part["type"] == "image_url" and str(_url_in(part)).startswith("data:application/pdf")
    return {"file_data": _url_in(part)} if is_pdf else None


def _url_in(part: _Part) -> object:
    return fields.get("url") if isinstance(fields := part.get("image_url"), dict) else fields


def _text_of(name: str, file: _Part, cancellation: Cancellation) -> str:
    if not isinstance(given := file.get("file_data"), str) or given.startswith(("http://", "https://")):
        raise RequestError(
            f"{name} is named by an id or a URL, but files are neither stored nor fetched; send its data"
        )
    try:
        data = (sent := SentFile.of(given)).data()
        codecs.lookup(sent.charset or "utf-8")
    except LookupError:
        raise RequestError(f"{name} has the unknown charset {sent.charset}; {_ADVICE}") from None
    except RequestError as error:
        raise RequestError(f"{name} {error}") from None
    return file_text(name, data, cancellation, sent.charset, _ADVICE)
