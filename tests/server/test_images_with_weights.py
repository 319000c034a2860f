"""SmolVLM's real weights, through the SDKs, against `transformers`."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from support.pictures import image_block, image_part, user_says
from support.servers import running_server

pytestmark = pytest.mark.hub

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODEL, ONE_TILE = f"hf:{REPOSITORY}:f16", ["--image-max-tokens", 64]
QUESTION, MOST_TOKENS = "What shape is this?", 16


def drawn(shape, colour, size):
    picture, (x, y) = Image.new("RGB", size, "white"), (size[0] // 2, size[1] // 2)
    getattr(ImageDraw.Draw(picture), shape)((x - 130, y - 130, x + 130, y + 130), fill=colour)
    return picture


CIRCLE, SQUARE = drawn("ellipse", "red", (640, 320)), drawn("rectangle", "blue", (400, 400))


def reference(turns, picture, longest_edge):
    """The prompt's length, and the greedy reply."""
    processor = transformers.AutoProcessor.from_pretrained(REPOSITORY, size={"longest_edge": longest_edge})
    model = transformers.AutoModelForImageTextToText.from_pretrained(REPOSITORY, dtype=torch.float32)
    given = processor(
        text=processor.apply_chat_template(turns, add_generation_prompt=True), images=[picture], return_tensors="pt"
    )
    count = given["input_ids"].shape[1]
    generated = model.generate(**given, max_new_tokens=MOST_TOKENS, do_sample=False)[0, count:]
    return count, processor.decode(generated, skip_special_tokens=True).strip()


@pytest.mark.long
@pytest.mark.parametrize(("flags", "longest_edge"), [(ONE_TILE, 512), ([], 2048)], ids=["one tile", "the default"])
def test_it_agrees_with_transformers(flags, longest_edge):
    with running_server(MODEL, "--max-ctx", 2048, *flags) as server:
        reply = server.ask([user_says(image_part(CIRCLE), "Describe this.")], max_tokens=MOST_TOKENS)
    wanted = reference([user_says({"type": "image"}, "Describe this.")], CIRCLE, longest_edge)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content.strip()) == wanted


def test_it_names_what_a_picture_shows_and_has_it_cached_in_the_next_turn():
    with running_server(MODEL, "--max-ctx", 2048, *ONE_TILE) as server:
        reply = server.ask([user_says(image_part(CIRCLE), QUESTION)], max_tokens=MOST_TOKENS)
        said = reply.choices[0].message.content.strip()
        assert "circle" in said.lower()

        def ask(*messages):
            fields = {"model": "any", "max_tokens": MOST_TOKENS, "extra_body": {"temperature": 0}}
            return server.anthropic.messages.create(messages=messages, **fields)

        history = [user_says(image_block(CIRCLE), QUESTION), {"role": "assistant", "content": said}]
        later = ask(*history, user_says("What color is it?"))
        assert "red" in later.content[0].text.lower()
        assert later.usage.cache_read_input_tokens >= reply.usage.prompt_tokens - 4
        other = ask(user_says(image_block(SQUARE), QUESTION))
        assert "square" in other.content[0].text.lower() and other.usage.cache_read_input_tokens < 8
