"""Every template that trl ships, against the rendering of `transformers`."""

import importlib.util
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pflash.errors import ModelError
from pflash.models.model_file import ModelFile
from pflash.prompt.chat import parse_chat, text_part
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from support.gguf_editing import rewrite
from support.prompts import conversation, real_template, renderer, template_file

NAMES = (
    sorted(path.stem for path in template_file("").parent.glob("*.jinja")) if importlib.util.find_spec("trl") else []
)
TOKENS = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "Where."}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads <a> file é", "parameters": SCHEMA}}]
SYSTEM = conversation("system", "Be brief.")
TALK = conversation("user", "First question?", "assistant", "First answer.", "user", "Read 日本語.py")


def step(*paths, text=""):
    functions = {path: {"name": "read", "arguments": {"path": path}} for path in paths}
    calls = [{"id": path * 9, "type": "function", "function": function} for path, function in functions.items()]
    results = [{"role": "tool", "tool_call_id": path * 9, "content": f"print({path})"} for path in paths]
    return [{"role": "assistant", "content": text, "reasoning_content": "Let me look.", "tool_calls": calls}, *results]


def reference(source, messages, tools=None, **options):
    options = TOKENS | {"add_generation_prompt": True} | options
    return render_jinja_template([messages], tools, chat_template=source, **options)[0][0]


def in_parts(messages):
    return [message | {"content": [text_part(message["content"])]} for message in messages]


def opened(path):
    vocabulary = renderer().tokenizer.vocabulary
    return ChatTemplate.of(SimpleNamespace(vocabulary=vocabulary), path)


@pytest.mark.parametrize("name", NAMES)
def test_a_published_template(name):
    source, ours = real_template(name), Renderer(opened(template_file(name)), renderer().tokenizer)
    family, dialect = name.removesuffix("_training"), ours.template.dialect

    def text_of(messages, tools=None):
        """Every message with text must be located, or compression could not shorten it."""
        rendering = ours.render(parse_chat(messages, tools))
        located = {span.message: rendering.text[slice(*span.content)].decode() for span in rendering.spans}
        assert located == {index: message["content"] for index, message in enumerate(messages) if message["content"]}
        return rendering.text.decode()

    form = in_parts if family.startswith(("idefics", "llava")) or family == "smolvlm" else list
    talk = TALK if family in ("gemma", "mistral_v3") else SYSTEM + TALK  # those refuse a system message
    assert text_of(talk) == reference(source, form(talk))

    loop = SYSTEM + TALK + step("a")
    if dialect.takes_results_as_field:
        call = loop[-2] | {"tool_responses": [{"name": "read", "response": loop[-1]["content"]}]}
        assert text_of(loop, TOOLS) == reference(source, [*loop[:-2], call], TOOLS)
    elif dialect.shows_tools:
        assert text_of(loop, TOOLS) == reference(source, loop, TOOLS)
    else:
        assert "Reads <a> file é" in text_of(loop, TOOLS)
    if family.startswith(("qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder", "nemotron")):
        assert (dialect.shows_tools, dialect.call_format) == (True, "xml")
    elif family.startswith(("gemma4", "diffusion_gemma")):
        assert (dialect.call_format, dialect.thinks_in_channel) == ("gemma4", True)
        assert dialect.takes_results_as_field == (family in ("gemma4_v2", "gemma4_v6"))
    elif family.startswith("qwen") or not dialect.shows_tools:
        assert dialect.call_format == "json"
    else:
        assert dialect.call_format == ("bare_json" if family.startswith("llama3") else None)

    # What agents send, and many templates refuse: no user message, parallel calls, a late system message.
    text_of(SYSTEM + step("a", "b") + conversation("system", "Stop.", "user", "Why?", "user", "Say."), TOOLS)


def test_what_transformers_gives_a_template(synthetic, tmp_path):
    source = """{% for message in messages %}{% generation %}{% set inner = 1 %}{{ message.content }}{% endgeneration %}
    {{ inner is defined }} {{ message.thinking }}{% if loop.index > 1 %}{% break %}{% endif %}{% endfor %}
    {{ pad_token }} {{ unk_token }} {{ sep_token is defined }} {{ documents }} {{ tools | tojson(false, 1) }}
    {{ dict(b="é", a=1) | tojson(sort_keys=true, separators=[",", ":"]) }} {{ strftime_now("%Y") }} {{ eos_token }}"""
    ids = {"tokenizer.ggml.padding_token_id": ord("P"), "tokenizer.ggml.unknown_token_id": ord("U")}
    model = ModelFile(rewrite(synthetic("tiny-qwen35"), tmp_path / "named.gguf", ids))
    ours, messages = Renderer(ChatTemplate(source, model.vocabulary), model.tokenizer), TALK[:1] + step("a")
    for options in ({}, {"documents": [{"title": "T", "text": "x"}], "eos_token": "$"}):
        wanted = reference(source, messages, TOOLS, pad_token="P", unk_token="U", **options)
        assert ours.render(parse_chat(messages, TOOLS, options)).text.decode() == wanted


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "qwen3_8_v2", "llama3_1"])
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Count."}])
def test_a_final_message_is_continued_as_in_transformers(name, reasoning):
    source, messages = real_template(name), [*TALK, {"role": "assistant", "content": "One, two,"} | reasoning]
    chat = parse_chat(messages)
    prompt = renderer(source).continuing(replace(chat, messages=chat.messages[:-1]), chat.messages[-1])
    wanted = reference(source, messages, continue_final_message=True, add_generation_prompt=False)
    assert prompt.rendering.text.decode() == wanted


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "never shows the messages"),
        ("chatml", "never shows the messages: a question becomes 'chatml'"),
        ("User: {{ prompt }}", "never shows the messages"),
        ("{% for turn in messages %}{{ turn.text }}{% endfor %}", "never shows the messages"),
        ("{% for turn in messages %}{{ message.content }}{% endfor %}", "never shows .* 'message' is undefined"),
        ("{{ raise_exception('no') }}{{ messages }}", "never shows the messages: .* no"),
        ('{"bos_token": "<s>"}', "never shows the messages"),
        ("\n{{- range .Messages }}{{ .Content }}{{ end }}", "cannot be read as Jinja, at line 2"),
        ("{% for a in messages %}" * 30 + "{% endfor %}" * 30, "cannot be read"),
    ],
    ids=range(9),
)
def test_a_template_that_cannot_work_is_refused_when_it_is_opened(tmp_path, source, cause):
    (tmp_path / "own.jinja").write_text(source)
    with pytest.raises(ModelError, match=f"own.jinja: the chat template {cause}"):
        opened(tmp_path / "own.jinja")


def test_so_is_a_files_own(synthetic, tmp_path):
    model = rewrite(synthetic("tiny-qwen35"), tmp_path / "mute.gguf", {"tokenizer.chat_template": "Assistant:"})
    with pytest.raises(ModelError, match=r"mute\.gguf: the chat template never shows the messages"):
        ChatTemplate.of(ModelFile(model))


def test_a_template_as_people_save_it(tmp_path):
    source = real_template("qwen3_8_v2")
    config = json.dumps({"chat_template": source, "eos_token": "."})
    for saved in ("\ufeff" + source.replace("\n", "\r\n"), source + " \n\n\n", config):
        (tmp_path / "saved").write_bytes(saved.encode())
        assert opened(tmp_path / "saved").source == source


@pytest.mark.parametrize("test", ["not it.done", "not ns.done", "ns.done", "loop.last", "not loop.first"])
@pytest.mark.parametrize("branches", ["x{% set ns.done = it.done %}", "{% else %}y{% set ns.done = it.done %}"])
def test_a_loop_is_left_early_only_where_that_changes_nothing(test, branches):
    source = "{{ messages[0].content }}{% set ns = namespace(done=false) %}{% for it in items %}"
    source += f"{{% if {test} %}}{branches}{{% endif %}}{{% endfor %}}"
    items = [{"done": done} for done in (False, True, False, True)]
    assert renderer(source).template.render(TALK, None, {"items": items}) == reference(source, TALK, items=items)
