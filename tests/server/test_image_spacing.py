"""An image stands among the text as it does when the template gets its parts, and a processor expands its marker."""

import numpy as np
import pytest

from luce_server.attached_files import with_files_read
from luce_server.exchange import Request
from luce_server.protocols.history import read_history
from pflash.models.model_file import ModelFile
from pflash.models.vision.projector import Projector
from pflash.prompt.image_reader import ImageReader
from pflash.prompt.images import MARK_BYTES
from pflash.prompt.prompt import Span
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.runtime.cancellation import Cancellation
from support.pictures import image_part, noise, user_says
from support.prompts import template_file

IMAGE = None
ORDERS = [
    [IMAGE],
    [IMAGE, "Why?"],
    ["See this\n", IMAGE],
    [IMAGE, IMAGE, " Alike?"],
    ["Is ", IMAGE, "\nlike é", IMAGE, "?"],
]


@pytest.mark.parametrize(
    ("preset", "template_name"),
    [("tiny-qwen35", "qwen3_5_think"), ("tiny-gemma3", "gemma3"), ("tiny-gemma4", "gemma4"), ("tiny-llama", "smolvlm")],
)
def test_tokens_and_offsets(seeing, preset, template_name):
    model = ModelFile(seeing(preset)[0])
    projector, template = Projector(seeing(preset)[1], model), ChatTemplate.of(model, template_file(template_name))
    renderer, reader, layout = (
        Renderer(template, model.tokenizer),
        ImageReader(projector, template),
        projector.layout(64, 48),
    )
    expansion = projector.padding + b"".join(map(model.tokenizer.spelling, layout.tokens)).decode() + projector.padding
    for order in ORDERS:
        parts = user_says(*(it or {"type": "image"} for it in order))["content"]
        wanted = renderer.as_written(template.render_parts(parts).replace(projector.marker, expansion)).tokens
        sent = read_history([user_says(*(it or image_part(noise(0, 64, 48)) for it in order))], None, {})
        prompt = renderer.prompt(with_files_read(Request("", sent), reader, False, Cancellation()).chat)
        assert np.where(prompt.tokens < 0, projector.placeholder, prompt.tokens).tolist() == wanted.tolist()

        assert (np.diff(prompt.offsets) >= 0).all() and prompt.offsets[-1] == len(prompt.rendering.text)
        content = prompt.token_span(prompt.spans[0].content)
        for (byte, _), (first, _) in zip(prompt.rendering.images, prompt.images, strict=True):
            begin, end = prompt.token_span(Span(byte, byte + MARK_BYTES))
            assert content.begin <= begin == first and first + len(layout.tokens) <= end <= content.end
