"""Towers, their preprocessing and the decoder behind them, against `transformers`."""

from functools import cache

import pytest

from support.decoding import load, random_tokens, worst_row_error
from support.seeded_towers import TOWERS, drawing, logits_with_images, save_seeded_tower


@pytest.fixture(scope="module")
def seeded_tower(tmp_path_factory):
    return cache(lambda name: save_seeded_tower(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", TOWERS)
def test_two_images_of_different_shapes_agree_with_transformers(seeded_tower, fastest, name):
    model, images = seeded_tower(name), [drawing(150, 61), drawing(35, 50, 1)]
    projector, text = model.projector(), random_tokens(20, 200) + 20
    parts = [text[:7], images[0], text[7:10], images[1], text[10:]]
    decoder, tower = load(model.paths[0], fastest), projector.load(fastest.backend)
    tokens, is_image, logits = logits_with_images(decoder, tower, projector, parts, decoded=6)
    assert worst_row_error(logits, model.logits(tokens, is_image, images)) < (2e-2 if fastest.is_gpu else 5e-3)
