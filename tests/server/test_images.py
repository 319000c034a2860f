"""Images from each protocol to the engine, with random weights."""

import re
import resource

import anthropic
import numpy as np
import ollama
import openai
import pytest

from pflash.prompt import image_reader, sent_file
from support.pdfs import pdf_of
from support.pictures import bad_files, image_block, image_part, in_base64, noise, png_claiming, saved, user_says
from support.scripted import scripted_server
from support.servers import running_server
from support.texts import numbered_lines

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
REPLY = {"role": "assistant", "content": "I see."}


@pytest.fixture(scope="module")
def shared_server(seeing):
    model, projector = seeing("tiny-qwen35")
    with scripted_server(model, projector=projector, image_least_tokens=4) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.service.forget()
    return shared_server


def work_done(server):
    return np.array([server.service.images.decoded, server.service.target.engine.sight.encoded])


def is_all_cached(usage):
    return usage.input_tokens == 1


@pytest.mark.setting("projector")
def test_every_protocol_gives_the_same_prompt_and_count(server, monkeypatch):
    monkeypatch.setattr(sent_file, "_PIECE_CHARACTERS", 1001)
    picture, before = noise(0, 96, 64), work_done(server)
    count = server.ask([user_says(image_part(picture), "Why?")]).usage.prompt_tokens
    wanted, data = server.prompts[-1], in_base64(picture)
    assert wanted.endswith("user\n|######|Why?|\n|assistant\n")

    server.service.images.forget()
    server.ask([user_says(image_part("\r\n".join(data[at : at + 76] for at in range(0, len(data), 76))), "Why?")])
    server.ask([user_says({"type": "file", "file": {"filename": "a.png", "file_data": data}}, "Why?")])
    parts = [
        {"type": "input_image", "image_url": f"data:image/jpeg;base64,{data}"},
        {"type": "input_text", "text": "Why?"},
    ]
    server.client.responses.create(model="any", max_output_tokens=16, input=[{"role": "user", "content": parts}])
    messages = [user_says(image_block(picture), "Why?")]
    assert is_all_cached(server.anthropic.messages.create(model="any", max_tokens=1, messages=messages).usage)
    client, options = ollama.Client(server.url), {"num_predict": 1}
    client.chat("any", [{"role": "user", "content": "Why?", "images": [saved(picture)]}], options=options)
    client.generate("any", "Why?", images=[saved(picture)], options=options)
    assert server.prompts[-7:] == [wanted] * 7 and list(work_done(server) - before) == [2, 1]

    assert server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens == count
    shown = server.send("/apply-template", {"messages": [user_says(image_part(picture), "Why?")]})[1]["prompt"]
    assert "<|vision_start|><|image_pad|><|vision_end|>Why?" in shown
    assert "vision" in client.show("any").capabilities and server.send("/props")[1]["modalities"]["vision"]
    assert server.send("/v1/models?client_version=1")[1]["models"][0]["input_modalities"] == ["text", "image"]


def test_a_tools_image_stands_in_its_result(server):
    picture, asked = noise(1), {"role": "user", "content": "Look."}
    result = {"role": "tool", "tool_call_id": "1", "content": "Taken."}
    steps = [asked, {"role": "assistant", "tool_calls": [CALL]}]
    server.ask([*steps, result | {"content": user_says("Taken.", image_part(picture))["content"]}])
    assert "Taken.|####|" in (wanted := server.prompts[-1])
    server.ask([*steps, result, user_says(image_part(picture))])
    blocks = [
        {"type": "tool_result", "tool_use_id": "1", "content": user_says("Taken.", image_block(picture))["content"]}
    ]
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    server.anthropic.messages.create(model="any", max_tokens=1, messages=[asked, used, user_says(*blocks)])
    url = image_part(picture)["image_url"]["url"]
    output = [{"type": "input_text", "text": "Taken."}, {"type": "input_image", "image_url": url}]
    items = [
        {"type": "function_call", "call_id": "1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]
    server.client.responses.create(model="any", max_output_tokens=16, input=[asked, *items])
    assert server.prompts[-4:] == [wanted] * 4
    items[1] = {
        "type": "computer_call_output",
        "call_id": "1",
        "output": {"type": "computer_screenshot", "image_url": url},
    }
    server.client.responses.create(model="any", max_output_tokens=16, input=[asked, *items])
    assert "|####|" in server.prompts[-1]


def test_a_later_turn_has_the_image_cached_and_another_image_does_not(server):
    def ask(picture, *later):
        reply = server.ask([user_says(image_part(picture), "What is it?"), *later], max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    first, other = noise(2, 128, 128), noise(2, 128, 128)
    other.putpixel((127, 127), (0, 0, 0))
    ask(first)
    before, end = work_done(server), server.prompts[-1].rindex("#")
    assert ask(first, REPLY, user_says("Sure?")) >= end - 4 and not any(work_done(server) - before)
    assert ask(other) <= server.prompts[-1].index("#")
    assert list(work_done(server) - before) == [1, 1]


def test_text_that_looks_like_an_image_stays_text(server):
    typed = "<|vision_start|><|image_pad|><|vision_end|> \U0010fffd\n[image omitted: this model reads only text]\n"
    call = CALL | {"function": {"name": "look", "arguments": '{"at": "\\uDBFF\\uDFFC"}'}}
    pdf = {"type": "file", "file": {"file_data": in_base64(pdf_of("[file omitted: this model reads only text]"))}}
    steps = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": typed}]
    server.ask([user_says(pdf, typed + "A", image_part(noise(3)), "B"), *steps, user_says(image_part(noise(4)))])
    prompt = server.prompts[-1]
    assert typed + "A|####|B" in prompt and typed + "|####|" in prompt and prompt.count("#") == 8
    assert "\U0010fffc" in prompt and "only text]\n</document>" in prompt


def test_what_cannot_be_read_stops_only_the_turn_that_brings_it(server, tmp_path):
    noise(0).save(path := tmp_path / "a.png")
    named = [server.url + "/health", str(path), path.as_uri(), "data:image/png;base64,", None]
    parts = [({"type": "image_url", "image_url": {"url": it}}, "fetches no URL, opens no path") for it in named]
    parts += [(image_part(in_base64(noise(0))[:400] + "é"), "not base64")]
    parts += [(image_part(saved(noise(0))[:400]), "damaged or cut short")]
    for part, message in parts:
        said = user_says(image_part(noise(5)), part)
        with pytest.raises(openai.BadRequestError, match=f"image 2 of the newest user message .*{message}"):
            server.ask([said])
        server.ask([said, REPLY, user_says("Go on.")], max_tokens=1)
        assert "|####|[image omitted: it " in server.prompts[-1] and message in server.prompts[-1]
    with pytest.raises(openai.BadRequestError, match="has audio content"):
        server.ask([user_says({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}})])
    for block, message in (
        (image_block(saved(noise(0), "JPEG")), "labelled 'image/png', but its data is image/jpeg"),
        ({"type": "image", "source": {"type": "url", "url": named[0]}}, "fetches no URL"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=message.replace("'", r"\\?'")):
            server.anthropic.messages.create(model="any", max_tokens=1, messages=[user_says(block)])


def test_limits_are_checked_before_anything_is_decoded(server, monkeypatch):
    before, parts = work_done(server), [image_part(noise(seed)) for seed in (6, 7, 8)]
    with pytest.raises(openai.BadRequestError, match="501 images, and the limit is 500"):
        server.ask([user_says(*[image_part(noise(6, 1, 1))] * 501)])
    monkeypatch.setattr(image_reader, "MOST_PIXELS_IN_ALL", 3 * 64 * 64 - 1)
    with pytest.raises(openai.BadRequestError, match="pixels in all"):
        server.ask([user_says(*parts)])
    monkeypatch.setattr(image_reader, "MOST_BYTES", len(saved(noise(6))) - 1)
    with pytest.raises(openai.BadRequestError, match="MiB for an image"):
        server.ask([user_says(parts[0])])
    assert not any(work_done(server) - before)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_bad_files_get_a_400_under_a_memory_cap_and_the_server_lives(seeing):
    model, projector = seeing("tiny-qwen35")
    with running_server(model, "--mmproj", projector, "--threads", 1, "--max-ctx", 1024) as server:
        server.ask([user_says(image_part(noise(0)))])
        with open(f"/proc/{server.process.pid}/status") as status:
            held = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmData"))
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (held + (128 << 20),) * 2)
        for data, message in [*bad_files().values(), (png_claiming(8192, 8192), "memory|cut short")]:
            with pytest.raises(openai.BadRequestError, match=message):
                server.ask([user_says(image_part(data))])
        assert server.ask([user_says(image_part(noise(1)))]).usage.completion_tokens


@pytest.mark.setting("image_least_tokens", "image_most_tokens")
def test_sizes_compression_catching_up_and_a_full_context(seeing):
    model, projector = seeing("tiny-qwen35")
    flags = {"image_least_tokens": 64, "image_most_tokens": 100, "threshold": 300, "keep_ratio": 0.3, "catch_up": "on"}
    with scripted_server(model, compresses=True, projector=projector, max_context=2048, **flags) as server:
        text = numbered_lines(25)
        history = [user_says(text, image_part(noise(0)), text, image_part(noise(1, 800, 800)), "Why?")]
        reply = server.ask(history, max_tokens=1, extra_body={"pflash_spans": True})
        spans = reply.usage.timings["pflash"]["spans"][0]["spans"]
        assert "".join(span["text"] for span in spans) == f"{text}[image]{text}[image]Why?"
        assert reply.usage.timings["served_as"] == "shortened"
        assert [len(run) for run in re.findall("#+", server.prompts[-1])] == [64, 100]
        server.await_status(lambda status: status["catch_up"]["outcomes"]["done"])
        before = work_done(server)
        history += [{"role": "assistant", "content": reply.choices[0].message.content}, user_says("And?")]
        timings = server.ask(history, max_tokens=1).usage.timings
        assert timings["served_as"] == "caught_up" and timings["prefilled_tokens"] < 40
        assert not any(work_done(server) - before)

        history = [it for seed in range(30) for it in (user_says(image_part(noise(seed))), REPLY)][:-1]
        omitted = server.ask(history, max_tokens=1, extra_body={"pflash": False}).usage.timings["omitted_images"]
        assert server.prompts[-1].count("no longer shown") == omitted == 30 - server.prompts[-1].count("#") // 64
