"""previous_response_id, and the bounds of what it needs."""

import openai
import pytest

from luce_server.stored_turns import StoredTurns, Turn
from support.scripted import RESPONSES_TOOLS, xml_call


def create(server, text, **fields):
    return server.client.responses.create(model="any", input=text, **fields)


def test_it_gives_the_prompt_of_the_whole_conversation(scripted):
    server, tools = scripted().says(xml_call("weather", city="Oslo", days=2)), {"tools": RESPONSES_TOOLS}
    first = create(server, "Rain in Tromsø?", instructions="Only once.", **tools)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Yes."}
    *_, last = create(server.says("It rains."), [result], previous_response_id=first.id, stream=True, **tools)
    assert last.response.previous_response_id == first.id
    create(server, "Another branch", previous_response_id=last.response.id, **tools)
    create(server, "Thanks", previous_response_id=last.response.id, **tools)

    question, thanks = ({"role": "user", "content": text} for text in ("Rain in Tromsø?", "Thanks"))
    create(server, [question, *first.output, result, *last.response.output, thanks], **tools)
    assert server.prompts[-1] == server.prompts[-2] and "Only once." not in server.prompts[-1]


def test_a_count_includes_the_stored_turns(scripted):
    server = scripted().says("Hi.")
    previous = create(server, "Hello").id
    counted = server.client.responses.input_tokens.count(model="any", input="More", previous_response_id=previous)
    assert counted.input_tokens == create(server, "More", previous_response_id=previous).usage.input_tokens


@pytest.mark.setting("stored_turns_mib")
def test_what_was_not_kept_is_not_found(scripted):
    for server, fields in ((scripted(), {"store": False}), (scripted(stored_turns_mib=0), {})):
        first = create(server.says("Hi."), "Hello", **fields)
        with pytest.raises(openai.BadRequestError) as caught:
            create(server, "More", previous_response_id=first.id)
        assert (first.store, caught.value.code) == (False, "previous_response_not_found")


def test_a_turn_takes_room_once_and_outlasts_those_that_follow_it():
    size = Turn("", None, bytes(500)).size
    store = StoredTurns(4 * size)

    def add(name, parent=None):
        store.add(Turn(name, parent and store.find(parent), bytes(500)))

    for name, parent in (("a", None), ("b", "a"), ("c", "b"), ("x", None), ("y", None)):
        add(name, parent)
    assert [name for name in "abcxy" if store.find(name)] == list("abxy")
    for name, parent in ("cb", "dc", "ed"):
        add(name, parent)
    assert [name for name in "abcdexy" if store.find(name)] == list("abcd")
