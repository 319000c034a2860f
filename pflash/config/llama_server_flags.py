"""What each flag of llama-server means here: some of our settings, nothing, or a reason not to start.

A flag that takes the same values as one of ours is only another spelling of it, and stands in the settings table.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from pflash.config.lacking_flags import SAMPLERS
from pflash.config.settings import TABLE

Texts = dict[str, str | None]  # by field, as a user would spell them. None restores the default
Takes = Literal["nothing", "a value", "perhaps on or off"]

# These stand among the fields until the whole line has been read.
PATH, REPOSITORY, FILE, SPLIT, MAIN_CARD = "model_path", "model_repository", "model_file", "split_mode", "main_card"

_UNLIMITED = str(2**31 - 1)
_MOST_BLOCKS = 256
_EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_OTHER_WEIGHTS = ("attn_q", "attn_k", "attn_v", "attn_output", "ssm_out", "ffn_up", "ffn_gate_inp", "ffn_up_shexp")
_BACK_ENDS = {"cuda": "cuda", "rocm": "hip"}
_SPECULATORS = {
    "mtp": "mtp",
    "draft-mtp": "mtp",
    "draft-simple": "draft",
    "draft-dflash": "draft",
    "draft-dflash2": "draft",
    "ngram": "lookup",
    "none": "off",
}


class LackingError(Exception):
    """Its text names the nearest thing that we have."""


@dataclass(frozen=True)
class Rule:
    takes: Takes
    means: Callable[[str], Texts]  # empty if the flag is needless here. May raise ValueError


def _rules(names: str, takes: Takes, means: Callable[[str], Texts]) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(takes, means))


def _needless(names: str, takes: Takes = "a value") -> dict[str, Rule]:
    return _rules(names, takes, lambda _: {})


def _switch(names: str, **texts: str) -> dict[str, Rule]:
    return _rules(names, "nothing", lambda _: {**texts})


def _lacking(names: str, instead: str, *neutral: float | str) -> dict[str, Rule]:
    """Unless its value is one that asks for nothing."""

    def means(value: str) -> Texts:
        if (float(value) if re.fullmatch(r"-?\d*\.?\d+", value) else value) not in neutral:
            raise LackingError(instead)
        return {}

    return _rules(names, "a value", means)


def _spelling(field: str, **special: str | None) -> Callable[[str], Texts]:
    return lambda value: {field: special.get(value, value)}


def _from_file(field: str) -> Callable[[str], Texts]:
    return lambda path: {field: Path(path).expanduser().read_text(encoding="utf-8-sig")}


def _keys_from_file(path: str) -> Texts:
    lines = map(str.strip, Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines())
    return {"api_key": "\n".join(line for line in lines if line and not line.startswith("#"))}


def _devices(field: str) -> Callable[[str], Texts]:
    def named(theirs: str) -> str:
        if not (name := re.fullmatch(r"(cuda|rocm)(\d+)", theirs.lower())):
            raise LackingError("the devices here are CUDA0, ROCm0 and so on, and none; see --list-devices")
        return f"{_BACK_ENDS[name[1]]}:{name[2]}"

    return lambda value: {field: "cpu" if value == "none" else ",".join(map(named, value.split(",")))}


def _tensor_overrides(value: str) -> Texts:
    """Only those that send the experts of the first blocks, or of all, to the host."""
    overrides = [item.rpartition("=") for item in value.split(",")]
    try:
        pattern = re.compile("|".join(pattern for pattern, _, _ in overrides))
    except re.error:
        raise ValueError(value) from None
    names = [f"blk.{block}.{name}.weight" for block in range(_MOST_BLOCKS) for name in (*_EXPERTS, *_OTHER_WEIGHTS)]
    found, experts = [name for name in names if pattern.search(name)], [name for name in names if "_exps" in name]
    blocks = len(found) // len(_EXPERTS)
    if not blocks or found != experts[: blocks * len(_EXPERTS)] or any(place != "CPU" for _, _, place in overrides):
        raise LackingError("--n-cpu-moe N keeps the experts of the first N blocks in host memory")
    return {"host_blocks": str(blocks)}


def _speculator(value: str) -> Texts:
    kinds = {"ngram" if kind.startswith("ngram-") else kind for kind in value.split(",")}
    if kinds - _SPECULATORS.keys():
        raise LackingError("--speculator has mtp, draft and lookup")
    return {"speculator": next(ours for theirs, ours in _SPECULATORS.items() if theirs in kinds)}


def _metadata(key: str, kind: str) -> Callable[[str], Texts]:
    return lambda value: {"metadata": f"{key}={kind}:{value}"} if value not in ("0", "-1") else {}


# The values by which llama-server says "automatic" or "no limit".
_SPECIAL: dict[str, dict[str, str | None]] = {
    "max_context": {"0": None},
    "parallel": {"-1": None},
    "threads": {"-1": None, "0": None},
    "default_max_tokens": {"-1": _UNLIMITED, "-2": _UNLIMITED},
    "thinking_tokens": {"-1": None},
    "gpu_layers": {"-1": None, "auto": None, "all": None},
    "default_seed": {"-1": None},
    "default_rep_window": {"-1": _UNLIMITED},
    "default_effort": {"default": None},
    "image_least_tokens": {"-1": None},
    "image_most_tokens": {"-1": None},
}

RULES: dict[str, Rule] = {
    **{
        name: Rule("a value", _spelling(field, **_SPECIAL.get(field, {})))
        for field, entry in TABLE.items()
        for name in entry.llama_server
    },
    # The same thing in another form
    **_rules("-m --model", "a value", _spelling(PATH)),
    **_rules("-hf -hfr --hf-repo", "a value", _spelling(REPOSITORY)),
    **_rules("-hff --hf-file", "a value", lambda name: {FILE: PurePosixPath(name).name}),
    **_rules("-hfd -hfrd --hf-repo-draft --spec-draft-hf", "a value", lambda name: {"draft": f"hf:{name}"}),
    **_rules("--draft", "a value", lambda value: {} if value.isdecimal() else {"draft": value}),  # there, a count
    **_rules("--spec-type", "a value", _speculator),
    **_rules("-a --alias", "a value", lambda names: {"model_name": names.partition(",")[0].strip()}),
    **_rules("--api-key-file", "a value", _keys_from_file),
    **_rules("-dev --device", "a value", _devices("device")),
    **_rules("-devd --device-draft --spec-draft-device", "a value", _devices("draft_device")),
    **_rules("-sm --split-mode", "a value", lambda mode: {} if mode in ("row", "tensor") else {SPLIT: mode}),
    **_rules("-mg --main-gpu", "a value", lambda card: {MAIN_CARD: str(int(card))}),
    **_rules("-ot --override-tensor", "a value", _tensor_overrides),
    **_rules("-rea --reasoning", "perhaps on or off", _spelling("default_thinking", auto=None)),
    **_rules("--grammar-file", "a value", _from_file("default_grammar")),
    **_rules("-jf --json-schema-file", "a value", _from_file("default_schema")),
    **_rules("--rope-scaling", "a value", _metadata("rope.scaling.type", "str")),
    **_rules("--rope-scale", "a value", _metadata("rope.scaling.factor", "float")),
    **_rules("--rope-freq-scale", "a value", lambda it: {"metadata": f"rope.scaling.factor=float:{1 / float(it)}"}),
    **_rules("--rope-freq-base", "a value", _metadata("rope.freq_base", "float")),
    **_rules("--yarn-orig-ctx", "a value", _metadata("rope.scaling.original_context_length", "int")),
    **_rules("--yarn-beta-fast", "a value", _metadata("rope.scaling.yarn_beta_fast", "float")),
    **_rules("--yarn-beta-slow", "a value", _metadata("rope.scaling.yarn_beta_slow", "float")),
    **_switch("--reasoning-preserve", template_variables='{"preserve_thinking": true}'),
    **_switch("--no-reasoning-preserve", template_variables='{"preserve_thinking": false}'),
    **_switch("-cmoe --cpu-moe", host_blocks=str(_MOST_BLOCKS)),
    **_switch("--ui --webui", chat_page="on"),
    **_switch("--no-ui --no-webui", chat_page="off"),
    **_switch("--no-cache-prompt", cache_slots="0"),
    **_switch("--no-mmproj --no-mmproj-auto", projector="off"),
    # Always so here
    **_needless(
        """--jinja --metrics --slots --props --no-slots --cache-prompt -cb --cont-batching -kvu --kv-unified -kvo
        --kv-offload --no-context-shift --no-prefill-assistant --no-skip-chat-parsing
        --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent --spec-default
        -bs --backend-sampling --no-models-autoload""",
        "nothing",
    ),
    # They tune llama.cpp's own engine, or its log
    **_needless("-fa --flash-attn -fit --fit --log-colors", "perhaps on or off"),
    **_needless(
        """--mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack --no-host --swa-full
        --op-offload --no-op-offload --warmup --no-warmup -nocb --no-cont-batching -no-kvu --no-kv-unified --perf
        --no-perf --cache-idle-slots --no-cache-idle-slots -e --escape --no-escape -v --verbose --log-verbose
        --log-disable --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --no-log-jsonl
        --mmproj-auto --mmproj-offload --no-mmproj-offload""",
        "nothing",
    ),
    **_needless(
        """-b --batch-size -tb --threads-batch --threads-http -to --timeout --prio --prio-batch --poll --poll-batch
        --numa -lm --load-mode -lzm --lazy-mode -dt --defrag-thold --cache-reuse -cram --cache-ram
        -ctxcp --ctx-checkpoints --swa-checkpoints -cpent --checkpoint-every-n-tokens -cms --checkpoint-min-step
        -sps --slot-prompt-similarity --moe-cache-mib -lv --verbosity --log-verbosity --tags"""
    ),
    # Speculation paces itself, and never changes a reply
    **_needless(
        """--draft-n --draft-max --draft-min --draft-n-min --draft-p-min --draft-p-split --spec-draft-n-max
        --spec-draft-n-min --spec-draft-p-min --spec-draft-p-split -ngld --gpu-layers-draft --n-gpu-layers-draft
        --spec-draft-ngl -cd --ctx-size-draft -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft
        --spec-draft-threads-batch -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft
        --spec-draft-type-v --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits --spec-ngram-mod-n-min
        --spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-simple-size-n --spec-ngram-simple-size-m
        --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits
        --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits"""
    ),
    # They only tune something that is refused
    **_needless(
        """--keep --xtc-threshold --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker
        --adaptive-decay --dynatemp-exp --mirostat-lr --mirostat-ent"""
    ),
    **_lacking("--xtc-probability --dry-multiplier --dynatemp-range --mirostat", SAMPLERS, 0),
    **_lacking("--typical --typical-p", SAMPLERS, 1),
    **_lacking("--top-nsigma --top-n-sigma", SAMPLERS, -1, 0),
    **_lacking("--adaptive-target", SAMPLERS, -1),
    **_lacking("--yarn-ext-factor --yarn-attn-factor", "see --rope-scaling and --override-kv", -1),
    **_lacking("--reasoning-format", "reasoning always has a field of its own; see --reasoning", "auto", "deepseek"),
    **_lacking("--sleep-idle-seconds", "the model stays loaded; llama-swap's ttl stops an idle server", -1),
}

# Every other variable is LLAMA_ARG_ and its flag's name.
VARIABLES = {
    "LLAMA_API_KEY": "--api-key",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",
    "LLAMA_OFFLINE": "--offline",
    "LLAMA_LOG_FILE": "--log-file",
    "LLAMA_ARG_BATCH": "--batch-size",
    "LLAMA_ARG_UBATCH": "--ubatch-size",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_DIO": "--direct-io",
    "LLAMA_ARG_THINK": "--reasoning-format",
    "LLAMA_ARG_THINK_BUDGET": "--reasoning-budget",
    "LLAMA_ARG_THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_CHECKPOINT_EVERY_NT": "--checkpoint-every-n-tokens",
    "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K": "--spec-draft-type-k",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V": "--spec-draft-type-v",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
}
