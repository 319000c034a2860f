"""Text is shortened around images, and the oldest give way when the context is full."""

import random

import numpy as np
import pytest

from pflash.compression.tracing.recording import RecordedChat
from pflash.errors import ContextOverflowError
from pflash.models.tokenizer import shared_length
from pflash.prompt.images import Image, Spacing, free_marks
from support.prompts import built_in, renderer
from support.talks import Talk, document, safeguarded_talk, wish

GONE = "[an earlier image, no longer shown]"


def shown(talk, size=500, content=None):
    """The mark of one more image. Its tokens are all minus its number, unless `content` gives another."""
    mark, frame = next(free_marks("".join(talk.images))), renderer().tokenizer.reserved["<|endoftext|>"]
    tokens = np.array([frame, *[-(content or len(talk.images) + 1)] * size, frame], np.int32)
    talk.images[mark] = Image(tokens, Spacing("\n\n", "\n\n"))
    return mark


def seen(talk):
    """The size of each image in the served prompt, by its number."""
    prompt = talk.latest.served.prompt
    assert all(np.array_equal(prompt.tokens[at : at + len(it.tokens)], it.tokens) for at, it in prompt.images)
    numbers, sizes = np.unique(-prompt.tokens[prompt.tokens < 0], return_counts=True)
    return dict(zip(numbers.tolist(), sizes.tolist(), strict=True))


@pytest.mark.parametrize("make", [Talk, safeguarded_talk])
def test_text_is_shortened_around_images_wherever_they_stand(make):
    for seed in range(4):
        talk, text = make(), document(300)
        for place in sorted(random.Random(seed).sample(range(len(text)), 3) + [0] * (seed % 2), reverse=True):
            text = text[:place] + shown(talk) + text[place:]
        served = talk.ask(f"{text}\n\n{wish('item7')}")
        assert seen(talk) == dict.fromkeys(range(1, len(talk.images) + 1), 500)
        assert "item7;" in served and len(served) < len(text) / 2
        talk.ask(wish("item200"))
        assert "item200;" in talk.latest.served.prompt.rendering.text.decode().partition("find(item200")[0]
        assert sum(seen(talk).values()) == 500 * len(talk.images)


@pytest.mark.parametrize("environment", [{}, {"PFLASH_SELECT_MODE": "budget_only"}])
def test_the_built_in_profile_keeps_images_too(environment):
    talk = Talk(profile=built_in, **environment)
    served = talk.ask(f"{document(150)}{shown(talk)}{document(150, 'thing')}\n\n{wish('item7')}")
    assert seen(talk) == {1: 500} and len(served) < len(document(150))


def test_large_images_beside_little_text_are_no_reason_to_score():
    talk = Talk()
    talk.ask(shown(talk, 5000) + "What is this?")
    assert talk.scorer.calls == 0 and talk.latest.served.view.is_raw


def test_a_view_is_not_continued_for_another_image():
    talk = Talk()
    talk.ask(f"{shown(talk)}{document(300)}\n\n{wish('item7')}")
    talk.send()
    assert talk.report["decision"] == "repeat"
    talk.images.clear()
    shown(talk, content=9)
    talk.send()
    assert talk.report["decision"] == "region" and seen(talk) == {9: 500}


@pytest.mark.parametrize("flags", [{}, {"enabled": "off"}])
def test_the_oldest_images_give_way_in_batches(flags):
    talk, breaks = Talk(8000, flags), 0
    for turn in range(1, 31):
        talk.ask(shown(talk) + "And this?") if turn % 2 else talk.call("look", {}, shown(talk))
        gone = talk.latest.omitted_images
        assert list(seen(talk)) == list(range(gone + 1, turn + 1)) and (gone > 0) == (turn > 12)
        assert talk.latest.served.prompt.rendering.text.count(GONE.encode()) == gone
        assert len(talk.latest.served.prompt) <= talk.room.comfortable_prompt_tokens
        breaks += turn > 1 and not talk.only_appended
    assert breaks <= 6


def test_images_keep_half_of_the_room_beside_text_that_can_be_shortened():
    talk = Talk(8000)
    for _ in range(4):
        talk.ask(shown(talk) + "And this?")
    assert "item7;" in talk.ask(f"{document(900)}\n\n{wish('item7')}") and len(seen(talk)) == 4


def test_what_the_user_has_just_shown_never_gives_way_but_a_tools_images_do():
    talk = Talk(4000)
    with pytest.raises(ContextOverflowError):
        talk.ask("".join(shown(talk) for _ in range(9)) + "Which differs?")
    talk = Talk(4000)
    talk.add("user", "Look around.").call("look", {}, "".join(shown(talk) for _ in range(9)))
    assert list(seen(talk)) == [4, 5, 6, 7, 8, 9]


def test_a_recorded_chat_gives_the_same_tokens():
    talk = Talk()
    talk.ask(f"Is {shown(talk)} like {shown(talk)}?")
    recorded = RecordedChat.model_validate_json(RecordedChat.of(talk.latest.chat).model_dump_json())
    tokens = talk.latest.served.prompt.tokens
    assert shared_length(renderer().prompt(recorded.chat()).tokens, tokens) == len(tokens) > 1000
