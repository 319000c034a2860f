import base64

import openai
import pytest

from support.pdfs import pdf_of
from support.texts import numbered_lines

SHOWN = '<document name="a.pdf">\n[Page 1]\nThe rent is due.\n\n[Page 2]\nThe key is lost.\n</document>\nWhy?'


def packed(data, kind="application/pdf"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def file_part(url, name="a.pdf"):
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]


@pytest.fixture(scope="module")
def url():
    return packed(pdf_of("The rent is due.", "The key is lost."))


def test_a_pdf_is_the_same_text_in_every_protocol(scripted, url):
    server = scripted()
    wanted = server.ask(SHOWN).usage.prompt_tokens
    prompt = server.prompts[-1]
    assert server.ask(asking(file_part(url))).usage.prompt_tokens == wanted and server.prompts[-1] == prompt
    parts = [{"type": "input_file", "filename": "a.pdf", "file_data": url}, {"type": "input_text", "text": "Why?"}]
    server.client.responses.create(model="any", max_output_tokens=16, input=[{"role": "user", "content": parts}])
    assert server.prompts[-1] == prompt
    source = {"type": "base64", "media_type": "application/pdf", "data": url.partition(",")[2]}
    messages = asking({"type": "document", "title": "a.pdf", "source": source})
    server.anthropic.messages.create(model="any", max_tokens=9, messages=messages)
    assert server.prompts[-1] == prompt
    assert server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens == wanted


def test_a_pdf_in_a_tool_result_or_an_images_url_is_read(scripted, url):
    server = scripted()
    server.ask(asking({"type": "image_url", "image_url": {"url": url}}))
    assert "The key is lost." in server.prompts[-1]
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [file_part(url)]}
    server.ask([*asking(), {"role": "assistant", "tool_calls": [call]}, result])
    assert "The key is lost." in server.prompts[-1] and "omitted" not in server.prompts[-1]


def test_a_file_is_compressed_like_its_text(scripted):
    server, text = scripted(compresses=True, threshold=200, keep_ratio=0.3), numbered_lines(150)
    data = text.replace("\n", "\r\n").encode("utf-16")
    usage = server.ask(asking(file_part(packed(data, "text/plain"), "a.txt"))).usage
    prompt = server.prompts[-1]
    server.service.forget()
    server.ask(f'<document name="a.txt">\n{text}\n</document>\nWhy?')
    assert server.prompts[-1] == prompt and usage.timings["effective_prompt_tokens"] < usage.prompt_tokens / 2


@pytest.mark.parametrize(
    ("text", "encoding", "said"),
    [("café 5 €", "cp1252", "Windows-1252"), ("你好世界", "utf-16-le", '"UTF-16LE"'), ("café", "utf-16", "utf-8")],
)
def test_a_text_file_is_read_in_the_character_set_that_its_url_names(scripted, text, encoding, said):
    server = scripted()
    server.ask(asking(file_part(packed(text.encode(encoding), f"text/plain;charset={said}"), "a.txt")))
    assert f">\n{text}\n</document>" in server.prompts[-1]


def test_a_file_that_cannot_be_read_stops_only_the_turn_that_brings_it(scripted, url):
    server = scripted()
    for part, message in (
        (file_part(packed(pdf_of(None)), "scan.pdf"), "scan.pdf has no text layer"),
        (file_part(packed(b"PK\x03\x04"), "a.docx"), "a.docx is not plain text or a PDF"),
        (file_part("data:application/pdf;base64,é"), "not base64"),
        (file_part(packed(b"a", "text/plain;charset=windows-95")), "unknown charset windows-95"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "neither stored nor fetched"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            server.ask(asking(file_part(url), part))
        server.ask([*asking(file_part(url), part), {"role": "assistant", "content": "No."}, *asking()])
        assert "lost.\n</document>\n[file omitted: " in server.prompts[-1] and message in server.prompts[-1]
