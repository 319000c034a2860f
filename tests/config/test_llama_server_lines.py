"""A launch line that was written for llama-server works, or says why not."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from luce_server.launch import Launch
from luce_server.main import make_parser
from pflash.config.lacking_flags import instead_of
from pflash.config.llama_server_flags import RULES, VARIABLES
from pflash.config.llama_server_line import read_server_line
from pflash.config.resolve import resolve_settings
from pflash.config.settings import TABLE
from pflash.errors import SettingsError
from pflash.models.model_file import ModelFile
from pflash.models.shape import RopeScaling
from support.llama_cpp import needs_llama_cpp
from support.prompts import conversation, template_file
from support.scripted import CHAT_TOOLS, serving

# With whose docs they are written after, and some of what they must set.
LINES = {
    "llama.cpp": ("-m {model} -c 2048", {"max_context": 2048}),
    "llama.cpp, several users": ("-m {model} -c 16384 -np 4", {"max_context": 16384, "parallel": 4}),
    "llama.cpp, speculation": ("-m {model} -md {model}", {"speculator": "auto"}),
    "llama.cpp, grammar": ("-m {model} --grammar-file {grammar}", {"default_grammar": 'root ::= "yes"\n'}),
    "llama.cpp, tools": ("--jinja -fa -hf some/model:Q8_0", {}),
    "llama.cpp, Docker": ("-m {model} -c 512 --host 127.0.0.1 --port 8080 --n-gpu-layers 99", {"gpu_layers": 99}),
    "llama.vscode": (
        "-hf some/model --port 8012 -ngl 99 -fa -ub 1024 -b 1024 --ctx-size 0 --cache-reuse 256",
        {"port": 8012, "chunk": 1024, "max_context": None},
    ),
    "llama-swap": ("--port 5800 --model {model}", {"port": 5800}),
    "Qwen": (
        "-hf some/model:Q8_0 --jinja --reasoning-format deepseek -ngl 99 -fa -sm row --temp 0.6 --top-k 20 "
        "--top-p 0.95 --min-p 0 -c 40960 -n 32768 --no-context-shift",
        {"default_temperature": 0.6, "default_top_k": 20, "default_min_p": 0, "default_max_tokens": 32768},
    ),
    "Qwen, YaRN": ("-m {model} -c 131072 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768", {}),
    "Unsloth": (
        '--model {model} --alias "unsloth/Qwen3-Coder-Next" --seed 3407 --temp 1.0 --top-p 0.95 --min-p 0.01 '
        "--top-k 40 --port 8001",
        {"model_name": "unsloth/Qwen3-Coder-Next", "default_seed": 3407},
    ),
    "Unsloth, thinking": (
        "-hf some/model --ctx-size 16384 --temp 1.0 --top-p 0.95 --top-k 20 --min-p 0.00 --alias unsloth/Qwen3.5 "
        """--port 8001 --chat-template-kwargs '{{"enable_thinking":true}}'""",
        {"template_variables": {"enable_thinking": True}},
    ),
}


def read(line, **environment):
    return read_server_line(make_parser(), shlex.split(line), environment)


def settings_of(line, **environment):
    return resolve_settings(read(line, **environment).flags, environment={})


def refusal(capsys, line, **environment):
    with pytest.raises(SystemExit, match=r"^2$"):
        read(line, **environment)
    return capsys.readouterr().err.splitlines()[-1].removeprefix("luce_server: error: ")


def started(line):
    found = read(line)
    return serving(found.model, resolve_settings(found.flags | {"port": "0", "threads": "1"}))


@pytest.mark.parametrize("source", LINES)
def test_a_published_line_starts_a_server(source, synthetic, tmp_path, monkeypatch):
    model, (line, wanted) = synthetic("tiny-llama"), LINES[source]
    (tmp_path / "converted-v1").mkdir()
    (tmp_path / "converted-v1" / "some--model.q8_0.gguf").symlink_to(model)
    (tmp_path / "yes.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= "yes"\r\n')
    monkeypatch.setenv("PFLASH_CACHE_DIR", str(tmp_path))
    line = line.format(model=model, grammar=tmp_path / "yes.gbnf")
    assert {name: getattr(settings_of(line), name) for name in wanted} == wanted
    with started(line) as server:
        assert server.send("/v1/completions", {"prompt": "Hi", "max_tokens": 1})[1]["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-c 0 -np -1 -t -1 -ngl all -s -1 --reasoning-budget -1 --reasoning auto", ""),
        ("--parallel -1 --threads -1 --gpu-layers -1 -mg 0 --draft 16 --draft-max 8 --mirostat 0.0", ""),
        ("-c 512 --ctx-size=1024 --top_k 5", "--max-ctx 1024 --default-top-k 5"),
        ("--max-ctx 512 -c 1024", "--max-ctx 512"),
        ("-ctk q8_0 -ctv q4_0 -fa on", "--cache-type-k q8_0 --cache-type-v q4_0"),
        ("-dev CUDA1 -devd CUDA0 -md d.gguf", "--target-device cuda:1 --draft-device cuda:0 --draft d.gguf"),
        ("--device ROCm0 -hfd a/b:Q4_0", "--target-device hip:0 --draft hf:a/b:Q4_0"),
        ("-dev CUDA0,CUDA2 -sm layer -mg 1 -ts 3,1", "--target-device cuda:0,cuda:2 --tensor-split 3,1"),
        ("-dev CUDA0,CUDA2 -sm none -mg 1 -ts 3,1", "--target-device cuda:2"),
        ("-mm p.gguf --image-min-tokens -1 --image-max-tokens 512", "--mmproj p.gguf --image-max-tokens 512"),
        ("--no-mmproj", "--mmproj off"),
        ("-ncmoe 12", "--host-blocks 12"),
        ("--cpu-moe", "--host-blocks 256"),
        ("-ot .ffn_.*_exps.=CPU", "--host-blocks 256"),
        (r"-ot 'blk\.[0-9]\..*exps=CPU,blk\.1[01]\..*exps=CPU'", "--host-blocks 12"),
        ("-sm none -mg 2", "--target-device auto:2"),
        ("-a first,second --no-cache-prompt", "--model-name first --prefix-cache-slots 0"),
        ("--spec-type ngram-mod,draft-mtp --spec-draft-n-max 2", "--speculator mtp"),
        ("--spec-type ngram-simple", "--speculator lookup"),
        ("-rea off --reasoning-budget 0", "--default-thinking off --think-max-tokens 0"),
        (
            """--reasoning-preserve --chat-template-kwargs '{"a": 1}'""",
            """--chat-template-kwargs '{"preserve_thinking": true, "a": 1}'""",
        ),
    ],
)
def test_their_flags_are_ours(theirs, ours):
    assert read(f"-m x {theirs}").flags == read(f"x {ours}").flags


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("-hf a/b:Q4_K_M", "hf:a/b:Q4_K_M"),
        ("-hf a/b:Q8_0 -hff folder/b-UD-Q4_K_XL.gguf", "hf:a/b:b-UD-Q4_K_XL.gguf"),
        ("-fa x.gguf --lazy-draft", "x.gguf"),
        ("-- -m", "-m"),
    ],
)
def test_the_model(line, model):
    assert read(line).model == model


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-ot ffn_up_exps=CPU", "--n-cpu-moe N keeps"),
        ("-ot exps=CUDA1", "--n-cpu-moe N keeps"),
        ("-ot (=CPU", "-ot cannot be"),
        ("-dev CUDA0 -sm none -mg 1", "--main-gpu 1 is not among"),
        ("--embeddings", "--prefill-encoder"),
        ("-dev Vulkan0", "see --list-devices"),
        ("--media-path pictures", "--media-path is not supported .* opens no path"),
        ("--dry-multiplier 0.8", "the samplers here are --temp"),
        ("--reasoning-format none", "a field of its own"),
        ("--chat-template chatml", "--chat-template-file"),
        ("--lora a.gguf", "merge the adapter"),
        ("-ctk q5_1", "-ctk must be f16 or bf16 or q8_0 or q4_0, not 'q5_1'"),
        ("--temp hot", "--temp must be a number from 0 to 100"),
        ("-ts a,b", "-ts must be numbers"),
        ("-c --jinja", "-c needs a value"),
        ("-hx", "-hx is not known"),
        ("--ctx-sise 5", "unrecognized arguments: --ctx-sise.*the nearest flag is --ctx-size"),
        ("-hf a/b", "name the model once"),
        ("--grammar-file absent.gbnf", "absent.gbnf cannot be read: No such file"),
    ],
)
def test_what_we_lack_stops_startup(capsys, line, message):
    assert re.search(message, refusal(capsys, f"-m x {line}"))


def test_their_variables_count_only_on_their_lines(capsys):
    given = {"LLAMA_ARG_MODEL": "x", "LLAMA_ARG_CTX_SIZE": "512", "LLAMA_ARG_N_PARALLEL": "2", "LLAMA_API_KEY": "a,b"}
    given |= {"LLAMA_ARG_JINJA": "1", "LLAMA_ARG_CACHE_PROMPT": "false", "LLAMA_ARG_CONTEXT_SHIFT": "0"}
    found = settings_of("-np 3", **given)
    assert (found.max_context, found.parallel, found.api_keys, found.cache_slots) == (512, 3, ["a", "b"], 0)
    assert read("", **given).model == "x"
    assert read("own.gguf", **given).flags == {}
    assert read("--prefill-upstream-base http://127.0.0.1:1", **given).model is None
    assert settings_of("own.gguf --api-key a,b").api_keys == ["a,b"]
    assert "LLAMA_ARG_MMPROJ_URL is not supported" in refusal(capsys, "-m x", LLAMA_ARG_MMPROJ_URL="p.gguf")


def test_each_key_of_a_file_opens_the_server(synthetic, tmp_path, capsys):
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n# old\r\n\r\nt,wo")
    with started(f"-m {synthetic('tiny-llama')} --api-key-file {keys}") as server:
        statuses = [server.send("/v1/models", headers={"x-api-key": key})[0] for key in ("one", "t,wo", "t", "# old")]
        assert statuses == [200, 200, 401, 401]
    keys.write_text("# none yet\n")
    assert "--api-key-file must be" in refusal(capsys, f"-m x --api-key-file {keys}")


@pytest.mark.setting("chat_page")
def test_without_the_page_a_browser_gets_what_programs_get(synthetic):
    with started(f"-m {synthetic('tiny-llama')} --no-webui") as server:
        assert server.send("/", headers={"Accept": "text/html"}) == (200, {"status": "ok"})
        assert server.send("/page/markdown", {})[0] == 404


@pytest.mark.setting("gpu_layers")
def test_no_layers_on_the_card_means_the_cpu():
    assert settings_of("-m x -dev CUDA0 -ngl 0").device == "cpu"


@pytest.mark.setting("metadata")
def test_overridden_metadata_makes_another_model(synthetic):
    path = synthetic("tiny-llama")
    flags = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 256 --override-kv llama.context_length=int:1024"
    model = Launch.of(str(path), settings_of(f"-m x {flags}")).model
    assert model.shape.rope_scaling == RopeScaling("yarn", 4, pytest.approx(1.1386, abs=1e-4), 256, 32, 1)
    assert model.shape.context == 1024 and model.file.identity != ModelFile(path).file.identity


@pytest.mark.setting(
    "default_temperature",
    "default_top_k",
    "default_top_p",
    "default_min_p",
    "default_repetition_penalty",
    "default_presence_penalty",
    "default_frequency_penalty",
    "default_rep_window",
    "default_seed",
)
def test_sampling_defaults_are_those_of_a_request_that_names_none(synthetic, scripted_plainly):
    fields = {"temperature": 3, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.5, "seed": 7}
    fields |= {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repeat_last_n": 4}
    flags = " ".join(f"--{name} {value}" for name, value in fields.items())

    def text(server, **more):
        return server.send("/v1/completions", {"prompt": "Hi", "max_tokens": 24} | more)[1]["choices"][0]["text"]

    with started(f"-m {synthetic('tiny-llama')} {flags}") as server:
        assert text(server) == text(scripted_plainly, **fields) != text(server, seed=8)
        assert text(server, temperature=0) == text(scripted_plainly, **fields | {"temperature": 0})
        assert text(server, seed=-1) != text(server, seed=-1)


@pytest.fixture
def scripted_plainly(synthetic):
    with started(f"-m {synthetic('tiny-llama')}") as server:
        yield server


@pytest.mark.setting("default_thinking", "default_effort", "template_variables")
@pytest.mark.parametrize(
    ("flags", "by_default", "fields", "asked_for"),
    [
        ("--reasoning off", "</think>", {"think": True}, None),
        ("""--chat-template-kwargs '{"enable_thinking": false}'""", "</think>", {"reasoning_effort": "high"}, None),
        ("--reasoning-effort low", "set to low", {"think": False}, "</think>"),
    ],
)
def test_a_request_overrules_the_servers_reasoning(synthetic, flags, by_default, fields, asked_for):
    line = f"-m {synthetic('tiny-qwen35', 'q8_0')} -c 1024 --chat-template-file {template_file('qwen3_8_v2')} {flags}"
    with started(line) as server:
        for more in ({}, fields):
            server.ask("Hi", max_tokens=1, extra_body=more)
    assert by_default in server.prompts[0] and by_default not in server.prompts[1]
    assert (asked_for or "<think>") in server.prompts[1]


@pytest.mark.setting("default_grammar", "default_schema")
@pytest.mark.parametrize("flags", ["""--grammar 'root ::= "7"'""", """-j '{"const": 7}'"""])
def test_a_servers_format_holds_unless_the_request_has_a_format_or_tools(synthetic, flags):
    with started(f"-m {synthetic('tiny-llama')} {flags}") as server:

        def text(**fields):
            body = {"messages": conversation("user", "Hi"), "max_tokens": 8, "temperature": 0} | fields
            return server.send("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]

        assert json.loads(text()) == 7 and text(regex="a") == "a" and text(tools=CHAT_TOOLS) != text()


def test_a_bad_grammar_stops_startup(synthetic):
    with pytest.raises(SettingsError, match="--default-grammar"), started(f"-m {synthetic('tiny-llama')} --grammar ("):
        pass


@needs_llama_cpp
def test_every_flag_and_variable_of_llama_server_has_been_judged():
    text = subprocess.run([shutil.which("llama-server"), "--help"], capture_output=True, text=True).stdout
    own = {"-h", "--help", "--version", "--list-devices", *(name for entry in TABLE.values() for name in entry.flags)}
    entries = [entry for entry in re.split(r"\n(?=-\w|--\w)", text) if re.match(r"--?\w", entry)]
    assert len(entries) > 200
    for entry in entries:
        names, value = re.match(r"((?:-[\w.-]+,\s+)*-[\w.-]+)( \S)?", entry).groups()
        takes = "nothing" if not value else "perhaps on or off" if " [on|off" in entry[:60] else "a value"
        for flag in (flags := re.split(r",\s+", names)):
            assert RULES[flag].takes == takes if flag in RULES else flag in own or instead_of(flag), flag
        for variable in re.findall(r"\(env: (LLAMA_(?!LOG_)\w+)\)", entry):
            flag = VARIABLES.get(variable) or "--" + variable.removeprefix("LLAMA_ARG_").lower().replace("_", "-")
            assert flag in flags, variable
