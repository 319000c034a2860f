"""MODEL gives only its vocabulary and template, and all that is forwarded is counted."""

import json
import os

import pytest
import tokenizers

from luce_server.upstream.counting import CountingTemplate
from pflash.errors import ModelError
from pflash.models.gguf_file import GgufFile
from pflash.models.wording import Wording
from pflash.prompt.chat import parse_chat
from pflash.prompt.renderer import Renderer
from support.gguf_editing import rewrite
from support.prompts import conversation, real_template, renderer, template_file
from support.scripted import CHAT_TOOLS
from support.talks import document
from support.upstreams import call, proxy_for, stand_in

HELLO = conversation("user", "Hello")
WORDY = "{% for m in messages %}{{ m.content }}" + "pad " * 300 + "{% endfor %}"


def counted(proxy, messages=HELLO):
    return proxy.anthropic.messages.count_tokens(model="big", messages=messages).input_tokens


def history(reasoning="said_thought"):
    called = {"name": "weather", "arguments": json.dumps({"city": "said_argument"})}
    turn = {"role": "assistant", "content": "said_beside", "reasoning_content": reasoning}
    return [
        *conversation("system", "said_rule", "user", "said_first", "user", "said_again"),
        turn | {"tool_calls": [{"id": "call_1", "type": "function", "function": called}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "said_result"},
        *conversation("assistant", "<think>said_inline</think>said_answer", "user", "said_last"),
    ]


def test_no_published_template_hides_anything_from_the_count():
    tokenizer, chat = renderer().tokenizer, parse_chat(history(), CHAT_TOOLS)
    wanted = ["thought", "argument", "beside", "rule", "first", "again", "result", "inline", "answer", "last"]
    files = [path for path in template_file("qwen3").parent.glob("*.jinja") if "_training" not in path.stem]
    assert len(files) > 50
    for path in [path for path in files if "_v" not in path.stem]:
        template = CountingTemplate(path.read_text(encoding="utf-8"), tokenizer.vocabulary)
        text = Renderer(template, tokenizer).render(chat).text.decode()
        assert [word for word in wanted if text.count(f"said_{word}") != 1] == [], path.name
        assert "The forecast for a city." in text, path.name


def test_the_count_is_near_what_qwen3_8_reads():
    chat, exact = parse_chat(history(document(100)), CHAT_TOOLS), renderer(real_template("qwen3_8_v2"))
    counting = Renderer(CountingTemplate(exact.template.source, exact.tokenizer.vocabulary), exact.tokenizer)
    assert 0 <= len(counting.prompt(chat)) - len(exact.prompt(chat)) < 20


def test_old_reasoning_is_counted_and_made_to_fit(pair):
    (proxy, upstream), thought = pair(), document(400)
    blocks = [{"type": "thinking", "thinking": thought, "signature": "s"}, {"type": "text", "text": "Hi."}]
    messages = conversation("user", "Hello", "assistant", blocks, "user", "And?")
    assert counted(proxy, messages) >= counted(proxy, conversation("user", thought)) > 4000
    proxy.anthropic.messages.create(model="big", max_tokens=9, messages=messages)
    assert len(json.dumps(upstream.body["messages"])) < len(thought) / 2


def test_old_call_arguments_are_counted_and_made_to_fit(pair):
    (proxy, upstream), written = pair(), document(400)
    called = {"role": "assistant"} | call(0, "a", name="write", arguments=json.dumps({"text": written}))
    result = {"role": "tool", "tool_call_id": "a", "content": "Done."}
    reply = proxy.ask([*HELLO, called, result, *conversation("assistant", "Written.", "user", "And?")])
    assert reply.usage.prompt_tokens > 4000 and len(json.dumps(upstream.body["messages"])) < len(written) / 2


OTHER_MODELS = {
    "an architecture": {"general.architecture": "glm4moe"},
    "a pre-tokenizer": {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"},
    "a tokenizer": {"general.architecture": "rwkv7", "tokenizer.ggml.model": "rwkv"},
}


@pytest.mark.parametrize("lacking", OTHER_MODELS)
def test_a_model_that_we_cannot_run_still_gives_its_template(drafter, tmp_path, lacking):
    keys = OTHER_MODELS[lacking] | {"tokenizer.chat_template": WORDY}
    model = rewrite(drafter, tmp_path / "big-00001-of-00009.gguf", keys)
    os.truncate(model, model.stat().st_size - 1000)
    assert (Wording.read(model).tokenizer is None) == (lacking == "a tokenizer")
    with stand_in({"id": "big"}) as upstream, proxy_for(upstream.url, drafter, model) as proxy:
        assert counted(proxy) > 300 and proxy.ask("Hello").choices[0].message.content == "Yes."


@pytest.mark.parametrize("template", [None, "{% unheard_of %}"])
def test_a_model_needs_no_template_that_we_can_read(drafter, tmp_path, template):
    model = rewrite(drafter, tmp_path / "big.gguf", {"tokenizer.chat_template": template})
    with stand_in({"id": "big"}) as upstream, proxy_for(upstream.url, drafter, model) as proxy:
        assert proxy.ask("Hello").choices[0].message.content == "Yes."


def test_saved_views_stay_filed_under_the_whole_file(drafter):
    assert Wording.read(drafter).identity == GgufFile(drafter).identity


def test_saved_views_are_found_again_only_with_the_same_model(drafter, tmp_path):
    other, first = rewrite(drafter, tmp_path / "big.gguf", {"general.name": "big"}), document(100) + "\n\nWhich?"
    chats = [conversation("user", first), conversation("user", first, "assistant", "Yes.", "user", "And item7?")]
    turns = []
    with stand_in({"id": "big", "max_model_len": 4000}) as upstream:
        for model, messages in ((other, chats[0]), (drafter, chats[1]), (other, chats[1])):
            with proxy_for(upstream.url, drafter, model, disk_folder=tmp_path / "cache") as proxy:
                turns.append(proxy.ask(messages).usage.timings["pflash"]["unified"]["turn"])
    assert turns == [1, 1, 2]


@pytest.mark.parametrize("pattern", [None, r"\p{L}+|\p{N}{1,3}|[^\p{L}\p{N}]"])
def test_a_checkpoints_folder_needs_only_its_tokenizer(tmp_path, pattern):
    steps = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    bytes_step = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*steps, bytes_step])
    text = "The quick brown fox jumps over the lazy dog, and runs. " * 20
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=bytes_step.alphabet(), special_tokens=["<|end|>"])
    own.train_from_iterator([text], trainer)
    own.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(WORDY)
    wording = Wording.read(tmp_path)
    assert wording.template == WORDY
    assert len(wording.tokenizer.encode(text)[0]) == pytest.approx(
        len(own.encode(text).ids), rel=0.05 if pattern else 0
    )


def test_a_folder_that_is_no_checkpoint_or_has_a_damaged_template_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"tokenizer_config\.json not found"):
        Wording.read(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "chat_template.jinja").write_bytes(b"caf\xe9")
    with pytest.raises(ModelError, match="the chat template cannot be read"):
        Wording.read(tmp_path)
