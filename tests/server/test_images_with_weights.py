"""SmolVLM's real weights, through the SDKs, against `transformers`."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from support.pictures import image_block, image_part, user_says
from support.servers import running_server

pytestmark = pytest.mark.hub

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, FOLLOW_UP, MOST_TOKENS = "What shape is this?", "What color is it?", 12


def drawn(shape, colour, size):
    picture, (x, y) = Image.new("RGB", size, "white"), (size[0] // 2, size[1] // 2)
    getattr(ImageDraw.Draw(picture), shape)((x - 130, y - 130, x + 130, y + 130), fill=colour)
    return picture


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


@pytest.mark.parametrize(
    ("flags", "longest_edge"),
    [
        pytest.param(["--image-max-tokens", 64], 512, id="one tile"),
        pytest.param([], 2048, id="all tiles", marks=pytest.mark.long),
    ],
)
def test_it_names_what_a_picture_shows_and_has_it_cached_in_the_next_turn(flags, longest_edge):
    circle, square = drawn("ellipse", "red", (640, 320)), drawn("rectangle", "blue", (400, 400))
    with running_server(f"hf:{REPOSITORY}:f16", "--max-ctx", 2048, *flags) as server:
        reply = server.ask([user_says(image_part(circle), QUESTION)], max_tokens=MOST_TOKENS)
        said = reply.choices[0].message.content.strip()
        assert "circle" in said.lower()
        wanted = reference([user_says({"type": "image"}, QUESTION)], circle, longest_edge)
        assert (reply.usage.prompt_tokens, said) == wanted

        def ask(*messages):
            return server.anthropic.messages.create(
                model="any", max_tokens=MOST_TOKENS, messages=messages, extra_body={"temperature": 0}
            )

        later = ask(
            user_says(image_block(circle), QUESTION), {"role": "assistant", "content": said}, user_says(FOLLOW_UP)
        )
        assert "red" in later.content[0].text.lower()
        assert later.usage.cache_read_input_tokens >= reply.usage.prompt_tokens - 4
        other = ask(user_says(image_block(square), QUESTION))
        assert "square" in other.content[0].text.lower()
        assert other.usage.cache_read_input_tokens < 8
