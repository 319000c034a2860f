"""Towers and the decoders behind them, against `transformers` and llama.cpp."""

import subprocess

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw

from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.models.convert.conversion import convert_projector
from pflash.models.hub import locate_model
from pflash.models.model_file import ModelFile
from pflash.models.vision.locating import locate_projector
from pflash.models.vision.projector import Projector
from support.decoding import DECODE, PREFILL, feed, load, random_tokens, worst_row_error
from support.llama_cpp import needs_llama_cpp
from support.seeded_towers import TOWERS, drawing, logits_with_images, prompt_with_images

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def embeddings_of(projector, device, image):
    return projector.load(device.backend).encode(projector.patches(image), 0)[0].embeddings.read()


@pytest.mark.parametrize("name", TOWERS)
def test_two_images_of_different_shapes_agree_with_transformers(seeded_tower, fastest, name):
    model, images = seeded_tower(name), [drawing(150, 61), drawing(35, 50, 1)]
    projector, text = model.projector(), random_tokens(20, 200) + 20
    parts = [text[:7], images[0], text[7:10], images[1], text[10:]]
    decoder, tower = load(model.paths[0], fastest), projector.load(fastest.backend)
    tokens, is_image, logits = logits_with_images(decoder, tower, projector, parts, decoded=6)
    assert worst_row_error(logits, model.logits(tokens, is_image, images)) < (2e-2 if fastest.is_gpu else 5e-3)


def test_a_quantised_projector_stays_close(seeded_tower, fastest, tmp_path):
    model, image = seeded_tower("qwen35"), drawing(64, 64)
    convert_projector(model.folder, tmp_path / "q8.gguf", "q8_0", "qwen35")
    got = embeddings_of(Projector(tmp_path / "q8.gguf", ModelFile(model.paths[0])), fastest, image)
    assert 0 < worst_row_error(got, embeddings_of(model.projector(), fastest, image)) < 5e-2


def test_an_image_that_interrupts_another_changes_neither(seeded_tower, fastest):
    projector, images, inner = seeded_tower("qwen35").projector(), [drawing(64, 64), drawing(80, 72, 1)], []
    tower, (first, second) = projector.load(fastest.backend), map(projector.patches, images)
    outer = tower.encode(first, 0, lambda: inner.extend(tower.encode(second, 0)))
    for image, insert in zip(images, (outer[0], inner[0]), strict=True):
        assert_array_equal(insert.embeddings.read(), embeddings_of(projector, fastest, image))


def test_embeddings_are_overwritten_only_once_nothing_holds_them(seeded_tower, fastest):
    projector, images = seeded_tower("qwen35").projector(), [drawing(80, 72), drawing(64, 64, 1), drawing(96, 96, 2)]
    tower, wanted = projector.load(fastest.backend), [embeddings_of(projector, fastest, image) for image in images]
    held = [tower.encode(projector.patches(image), 0)[0] for image in images]
    for image, rows in zip(images, wanted, strict=True):
        assert_array_equal(held.pop(0).embeddings.read(), rows)
        assert_array_equal(tower.encode(projector.patches(image), 0)[0].embeddings.read(), rows)


def greedy_text(model, images, cpu):
    """No token comes twice, for random weights would soon only repeat one."""
    file, projector, decoder = ModelFile(model.paths[0]), model.projector(), load(model.paths[0], cpu)
    texts = [file.tokenizer.encode(text)[0] for text in ("Is ", " like ", " at all")]
    opening = [file.vocabulary.roles["bos"]] if file.vocabulary.adds_bos else []
    parts, sequence = [opening, texts[0], images[0], texts[1], images[1], texts[2]], decoder.new_sequence()
    prompt, inserts = prompt_with_images(projector.load(cpu.backend), projector, parts)
    logits, tokens = _native.Pass(decoder, [_native.Feed(sequence, prompt, 1, inserts=inserts)], PREFILL).finish(), []
    while len(tokens) < 12:
        logits[0, tokens] = -np.inf
        tokens.append(logits.argmax())
        logits = feed(decoder, sequence, tokens[-1:], DECODE)
    return b"".join(map(file.tokenizer.spelling, tokens))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen35", [(64, 64)] * 2),
        ("llama", [(96, 64), (32, 96)]),
        ("gemma3", [(168, 168)] * 2),
        ("gemma4", [(120, 84), (60, 168)]),
    ],
)
def test_greedy_text_agrees_with_llama_cpp(seeded_tower, cpu, tmp_path, name, sizes):
    """At sizes that leave little to resize, in an image or in a table of positions: llama.cpp has its own ways."""
    model, images = seeded_tower(name), [drawing(4, 4, seed).resize(size) for seed, size in enumerate(sizes)]
    command = ["llama-mtmd-cli", "-m", model.paths[0], "--mmproj", model.paths[1], "--temp", "0", "-n", "100"]
    command += ["-p", "Is <__media__> like <__media__> at all", "-t", "1", "-c", "1024", "--no-warmup", "-fa", "off"]
    command += ["--jinja", "--chat-template", "{% for message in messages %}{{ message.content }}{% endfor %}"]
    command += ["--image-min-tokens", "8", "--image-max-tokens", "200", "--ignore-eos", "--presence-penalty", "1000"]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
        command += ["--image", tmp_path / f"{index}.png"]
    theirs = subprocess.run(command, check=True, capture_output=True).stdout

    # The program may exit before it has printed its last tokens, so it is asked for many more than are compared.
    ours, swapped = (greedy_text(model, order, cpu).strip() for order in (images, images[::-1]))
    assert theirs.strip()[: len(ours)] == ours != swapped


@pytest.mark.hub
@pytest.mark.long
def test_real_smolvlm_agrees_with_transformers(cpu):
    cache_dir, image = resolve_settings({}).cache_dir, Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).ellipse((220, 50, 420, 250), "red")
    file = ModelFile(path := locate_model(f"hf:{SMOLVLM}:f16", cache_dir))
    projector_path = locate_projector(f"hf:{SMOLVLM}", cache_dir)
    before, after = "<|im_start|>User:", "What colour is the circle?<end_of_utterance>\nAssistant:"
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    whole = processor(images=[image], text="<image>")["input_ids"][0]
    assert Projector(projector_path, file).layout(*image.size).tokens.tolist() == whole

    projector, answer = Projector(projector_path, file, most_tokens=320), " Red"
    parts = [processor.tokenizer.encode(before), image, processor.tokenizer.encode(after + answer)]
    tokens, _, logits = logits_with_images(load(path, cpu), projector.load(cpu.backend), projector, parts, decoded=3)
    text = f"{before}<image>{after}{answer}"
    inputs = processor(images=[image], text=text, size={"longest_edge": 1024}, return_tensors="pt")
    with torch.no_grad():
        reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        wanted = reference(**inputs).logits[0].numpy()
    assert tokens.tolist() == inputs["input_ids"][0].tolist()
    assert worst_row_error(logits, wanted) < 1e-2
    assert logits[-2].argmax() == tokens[-1]
