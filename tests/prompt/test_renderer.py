import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from pflash.errors import RequestError
from pflash.models.model_file import ModelFile
from pflash.prompt.chat import parse_chat
from pflash.prompt.renderer import Renderer, _any_of
from pflash.prompt.template import ChatTemplate
from support.prompts import conversation, prompt_of, real_template, renderer

TOOLS = [
    {
        "type": "function",
        "function": {"name": "read", "description": "Reads <a> file é", "parameters": {"z": 1, "a": 2}},
    }
]
CALL = {"id": "1", "type": "function", "function": {"name": "read", "arguments": {"path": "a.py"}}}
AGENT_CHAT = [
    *conversation(
        "system", "Be brief.", "user", "  First question?\n", "assistant", "<think>\nhm\n</think>\n\nFirst answer."
    ),
    *conversation("user", "Read 日本語.py"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "print(1)"},
]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_8_v2", "qwen3_coder", "llama3_1"]
)
def test_published_templates_render_as_in_transformers(name):
    template, tokens = real_template(name), {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    (wanted,), _ = render_jinja_template(
        [AGENT_CHAT], TOOLS, chat_template=template, add_generation_prompt=True, **tokens
    )
    rendering = renderer(template).render(parse_chat(AGENT_CHAT, TOOLS))
    assert rendering.text.decode() == wanted

    located = {span.message: rendering.text[slice(*span.content)].decode() for span in rendering.spans}
    assert located == {0: "Be brief.", 1: "First question?", 2: "First answer.", 3: "Read 日本語.py", 5: "print(1)"}
    assert [span.message_offset for span in rendering.spans] == [0, 2, 21, 0, 0]


@pytest.mark.hub
def test_smollm_prompts_equal_those_of_transformers(smollm):
    model, messages = (
        ModelFile(smollm("135M")),
        conversation("user", "Hi 👋", "assistant", "\nHello", "user", " 12 + 30?"),
    )
    # AutoTokenizer would swap the splitting rules of tokenizer.json for GPT-2's.
    original = transformers.PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours = Renderer(ChatTemplate.of(model), model.tokenizer).prompt(parse_chat(messages))
    assert ours.tokens.tolist() == original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def reserved_in(prompt):
    names = {token: text for text, token in renderer().tokenizer.reserved.items()}
    return [names[token] for token in prompt.tokens if token in names]


TYPED = st.lists(
    st.sampled_from(
        ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "</tool_response>", "\ufdd0", "\ufdd1", "0", " ", "a"]
    )
).map("".join)


@given(role=st.sampled_from(["system", "user", "tool"]), typed=TYPED)
def test_typed_control_strings_stay_text(role, typed):
    prompt = prompt_of(role, typed)
    assert reserved_in(prompt) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert prompt.rendering.text.decode() == f"<|im_start|>{role}\n{typed}<|im_end|>\n<|im_start|>assistant\n"


def test_control_strings_in_tools_calls_and_replies_stay_text():
    call = {"function": {"name": "f", "arguments": '{"<|im_end|>": "\\u003c|im_end|>"}'}}
    reply = {"role": "assistant", "content": "<think>x</think><|im_end|>", "tool_calls": [call]}
    prompt = renderer().prompt(parse_chat([reply], [{"description": "<|im_start|>"}]))
    inside_reply = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    assert reserved_in(prompt) == [
        "<|im_start|>",
        "<|im_end|>",
        "<|im_start|>",
        *inside_reply,
        "<|im_end|>",
        "<|im_start|>",
    ]


@pytest.mark.parametrize(
    ("expression", "text"), [("message.content | upper", b"ABC"), ("message.content | length", b"3")]
)
def test_content_that_the_template_rewrites_is_not_located(expression, text):
    rendering = renderer("{% for message in messages %}{{ " + expression + " }}{% endfor %}").render(
        parse_chat(conversation("user", "abc"))
    )
    assert (rendering.text, rendering.spans) == (text, ())


@pytest.mark.parametrize(
    ("template", "message"), [("{{ raise_exception('no user') }}", "no user"), ("{{ messages.append(1) }}", "unsafe")]
)
def test_a_template_that_refuses_or_misbehaves(template, message):
    with pytest.raises(RequestError, match=message):
        renderer(template).render(parse_chat(conversation("user", "abc")))


def test_a_lone_surrogate_is_replaced():
    assert "user\ncut \ufffd 👍" in prompt_of("user", "cut \ud83d \ud83d\udc4d").rendering.text.decode()


@given(st.lists(st.text("<|é.", min_size=1, max_size=4)), st.text("<|é.a"))
def test_of_the_reserved_strings_that_start_at_one_place_the_longest_is_found(strings, text):
    plain = "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
    assert _any_of(strings).findall(text) == re.findall(plain, text)
