"""The one table of settings. Parsing, both profiles, --help and docs/settings.md all come from it."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from pflash.config.values import (
    BASE_URL,
    BOOLEAN,
    CURVE,
    DEVICE,
    DEVICES,
    FRACTION,
    INTEGER,
    JSON_OBJECT,
    KEYS,
    KV_TYPE,
    MARGIN,
    METADATA,
    MODEL,
    NUMBER,
    ON_OFF,
    ORIGINS,
    OUTPUT_PATH,
    PATH,
    POSITIVE,
    RATIO,
    SECONDS,
    SECRET,
    SHARE,
    SHARES,
    SIZE,
    TEXT,
    TOOL_NAMES,
    Curve,
    Kind,
    choice,
    integer,
    number,
    or_off,
    or_word,
)


@dataclass(frozen=True)
class Entry:
    names: tuple[str, ...]  # flags and variables; a flag wins
    kind: Kind[Any]
    builtin: str | None  # spelled as a user would; None means that `help` says what happens
    release: str | None
    help: str
    llama_server: tuple[str, ...] = ()  # its flags for the same thing, which luce_server takes too

    @property
    def flags(self) -> list[str]:
        return [name for name in self.names if name.startswith("--")]

    @property
    def variables(self) -> list[str]:
        return [name for name in self.names if not name.startswith("--")]


def _entry(
    names: str, kind: Kind[Any], builtin: str | None, help: str, release: str | None = None, llama: str = ""
) -> Any:
    default = None if builtin is None else kind.parse(builtin)
    entry = Entry(tuple(names.split()), kind, builtin, release, help, tuple(llama.split()))
    return field(default=default, metadata={"entry": entry})


@dataclass(frozen=True)
class Settings:
    host: str = _entry("--host", TEXT, "127.0.0.1", "The address to listen on.", llama="--host")
    port: int = _entry(
        "--port", integer(0, 65535), "8080", "The port to listen on; 0 picks a free one.", llama="--port"
    )
    model_name: str = _entry("--model-name", TEXT, "luce", "The model's name in replies.")
    api_key: SecretStr | None = _entry(
        "--api-key PFLASH_API_KEY", KEYS, None, "Clients must send this key.", llama="--api-key"
    )
    allowed_origins: tuple[str, ...] | None = _entry(
        "--allow-origin", ORIGINS, None, "The web pages that may call the server.", llama="--cors-origins"
    )
    max_queue: int = _entry("--max-queue", integer(0), "64", "How many requests may wait. One more gets a 503.")
    keep_alive_seconds: float = _entry(
        "--keep-alive",
        POSITIVE,
        "15",
        "Seconds of silence after which a stream gets a sign of life.",
        llama="--sse-ping-interval",
    )
    drain_seconds: float = _entry("--drain-timeout", SECONDS, "30", "How long shutdown waits for replies to finish.")
    chat_page: bool = _entry("--chat-page", ON_OFF, "on", "Whether browsers get the chat page at /.")
    stored_turns_mib: int = _entry(
        "--stored-turns-mib",
        integer(0),
        "256",
        "Memory for the turns that previous_response_id can name; 0 keeps none.",
    )
    inspect: bool = _entry(
        "--inspect", BOOLEAN, "0", "Show the text of the latest requests, and what was kept, under /status."
    )
    shortened_notice: bool = _entry(
        "--shortened-notice", BOOLEAN, "0", "End each reply that was made from shortened text with a line that says so."
    )
    upstream: str | None = _entry(
        "--prefill-upstream-base",
        BASE_URL,
        None,
        "An OpenAI-style server that generates the replies. With no path, /v1 is added.",
    )
    upstream_key: SecretStr | None = _entry("--prefill-upstream-key PFLASH_UPSTREAM_KEY", SECRET, None, "Its key.")
    upstream_model: str | None = _entry(
        "--prefill-upstream-model",
        TEXT,
        None,
        "The model that answers every request. Default: the one that the client names, or the upstream's only one.",
    )
    thinking_tokens: int | None = _entry(
        "--think-max-tokens",
        integer(0),
        None,
        "The most that any reply may spend on reasoning.",
        llama="--reasoning-budget",
    )
    answer_tokens: int = _entry(
        "--hard-limit-reply-budget",
        integer(0),
        "4096",
        "End reasoning when only this many tokens are left, or half of the limit if that is less; 0 never does.",
    )
    effort_low: int | None = _entry(
        "--reasoning-effort-low", or_off(integer(0)), "2048", "The reasoning budget of that effort, and of minimal."
    )
    effort_medium: int | None = _entry("--reasoning-effort-medium", or_off(integer(0)), "8192", "The same for medium.")
    effort_high: int | None = _entry("--reasoning-effort-high", or_off(integer(0)), "32768", "The same for high.")
    effort_xhigh: int | None = _entry("--reasoning-effort-x-high", or_off(integer(0)), "off", "The same for xhigh.")
    effort_max: int | None = _entry("--reasoning-effort-max", or_off(integer(0)), "off", "The same for max.")
    max_context: int | None = _entry(
        "--max-ctx",
        integer(16),
        None,
        "Served prompt plus reply, in tokens. Default: the most that the model and the memory plan allow.",
        llama="-c --ctx-size",
    )
    max_raw_tokens: int = _entry("--max-raw-tokens", integer(1), "1048576", "The longest prompt that is compressed.")
    default_max_tokens: int = _entry(
        "--default-max-tokens --max-tokens",
        integer(1),
        "16000",
        "The reply limit of a request that names none.",
        llama="-n --predict --n-predict",
    )
    chat_template_file: Path | None = _entry(
        "--chat-template-file",
        PATH,
        None,
        "A Jinja template to use in place of the model's own.",
        llama="--chat-template-file",
    )
    projector: str | None = _entry(
        "--mmproj",
        or_off(MODEL),
        "auto",
        "The projector, with which the model reads images. auto takes the one that an hf: model comes with.",
        llama="-mm --mmproj",
    )
    image_least_tokens: int | None = _entry(
        "--image-min-tokens",
        integer(4, 16384),
        None,
        "A smaller image is scaled up to this, if the model takes any size.",
        llama="--image-min-tokens",
    )
    image_most_tokens: int | None = _entry(
        "--image-max-tokens",
        integer(4, 16384),
        None,
        "A larger image is scaled down to this, if the model takes any size.",
        llama="--image-max-tokens",
    )
    template_variables: dict[str, Any] | None = _entry(
        "--chat-template-kwargs",
        JSON_OBJECT,
        None,
        "Variables for the template, where a request does not set them.",
        llama="--chat-template-kwargs",
    )
    default_thinking: bool | None = _entry(
        "--default-thinking",
        ON_OFF,
        None,
        "Whether the model reasons, if a request does not say. Default: the template's.",
    )
    default_effort: str | None = _entry(
        "--default-reasoning-effort",
        choice("minimal", "low", "medium", "high", "xhigh", "max"),
        None,
        "The same for its effort.",
        llama="--reasoning-effort",
    )
    default_temperature: float | None = _entry(
        "--default-temperature",
        number(0, 100),
        None,
        "The temperature of a request that names none. Default: the model file's.",
        llama="--temp --temperature",
    )
    default_top_k: int | None = _entry("--default-top-k", integer(-1), None, "The same for top_k.", llama="--top-k")
    default_top_p: float | None = _entry("--default-top-p", SHARE, None, "The same for top_p.", llama="--top-p")
    default_min_p: float | None = _entry("--default-min-p", SHARE, None, "The same for min_p.", llama="--min-p")
    default_repetition_penalty: float | None = _entry(
        "--default-repetition-penalty", number(0.01, 100), None, "The same for that penalty.", llama="--repeat-penalty"
    )
    default_presence_penalty: float | None = _entry(
        "--default-presence-penalty", number(-2, 2), None, "The same for that penalty.", llama="--presence-penalty"
    )
    default_frequency_penalty: float | None = _entry(
        "--default-frequency-penalty", number(-2, 2), None, "The same for that penalty.", llama="--frequency-penalty"
    )
    default_rep_window: int | None = _entry(
        "--default-rep-window",
        integer(0),
        None,
        "The same for the tokens that penalties count.",
        llama="--repeat-last-n",
    )
    default_seed: int | None = _entry(
        "--default-seed",
        integer(0),
        None,
        "The seed of a request that names none. Default: a random one.",
        llama="-s --seed",
    )
    default_grammar: str | None = _entry(
        "--default-grammar", TEXT, None, "A GBNF grammar for requests without tools or a format.", llama="--grammar"
    )
    default_schema: dict[str, Any] | None = _entry(
        "--default-json-schema", JSON_OBJECT, None, "The same with a JSON schema.", llama="-j --json-schema"
    )
    metadata: dict[str, Any] | None = _entry(
        "--override-kv",
        METADATA,
        None,
        "Replaces keys of the target's file. One that starts with rope. needs no prefix.",
        llama="--override-kv",
    )
    gpu_layers: int | None = _entry(
        "--gpu-layers",
        integer(0),
        None,
        "How many blocks lie wholly on the card; 0 means the CPU. Default: all.",
        llama="-ngl --n-gpu-layers --gpu-layers",
    )
    chunk: int | None = _entry(
        "--chunk",
        integer(1, 65536),
        None,
        "Tokens per prefill pass. Default: 8192 on a GPU, or less to fit; 512 on the CPU.",
        llama="-ub --ubatch-size",
    )
    device: str = _entry(
        "--target-device LUCE_TARGET_DEVICE",
        DEVICES,
        "auto",
        "Where the models run: cpu, cuda:N or hip:N, or several with commas. auto takes as few cards as fit.",
    )
    tensor_split: tuple[float, ...] | None = _entry(
        "--tensor-split",
        SHARES,
        None,
        "Each device's share of the blocks, such as 3,1. Default: by their free memory.",
        llama="-ts --tensor-split",
    )
    host_blocks: int | None = _entry(
        "--host-blocks",
        integer(0),
        None,
        "How many blocks keep their experts or feed-forward weights in host memory. Default: as few as fit.",
        llama="-ncmoe --n-cpu-moe -ncffn --n-cpu-ffn",
    )
    memory_limit: int | None = _entry(
        "--device-memory-limit", SIZE, None, "The most to use of each device, the driver's share included."
    )
    gpu_kernels: str = _entry(
        "--gpu-kernels PFLASH_GPU_KERNELS",
        choice("fastest", "common", "portable"),
        "fastest",
        "common makes an H100 run the kernels of other NVIDIA cards, and portable makes any run those of AMD cards.",
    )
    parallel: int | None = _entry(
        "--parallel",
        integer(1, 64),
        None,
        "How many requests run at once, or one more if short and long prompts meet. Default: 4, or fewer to fit.",
        llama="-np --parallel",
    )
    speculator: str = _entry(
        "--speculator",
        choice("auto", "off", "lookup", "draft", "mtp"),
        "auto",
        "What guesses the next tokens. auto is draft with --draft, else mtp if the file has it, else lookup.",
    )
    draft: str | None = _entry(
        "--draft",
        MODEL,
        None,
        "The draft model, or a DFlash draft, which guesses tokens. Default: the drafter's file.",
        llama="-md --model-draft --spec-draft-model",
    )
    draft_device: str | None = _entry(
        "--draft-device",
        DEVICE,
        None,
        "The draft model's card, of the same kind as the target's, which is the default.",
    )
    key_type: str | None = _entry(
        "--cache-type-k",
        KV_TYPE,
        None,
        "How the target's keys are stored. Default: f16, or q8_0 if that is needed to fit.",
        llama="-ctk --cache-type-k",
    )
    value_type: str | None = _entry(
        "--cache-type-v", KV_TYPE, None, "The same for its values.", llama="-ctv --cache-type-v"
    )
    int8_prefill: str = _entry(
        "--int8-prefill",
        choice("auto", "on", "off"),
        "auto",
        "Multiply in 8-bit integers in an NVIDIA card's long prefills. auto does if a trial finds that faster.",
    )
    fp8_prefill: bool = _entry("--fp8-prefill", ON_OFF, "off", "Multiply in 8-bit floats during the target's prefill.")
    fp8_weights: bool = _entry("--fp8-weights", BOOLEAN, "0", "Store the target's 16-bit matrices as 8-bit floats.")
    fp8_head: bool = _entry("--fp8-head", ON_OFF, "on", "Off keeps the output head in its own precision.")
    fp8_linear_attention: bool = _entry(
        "--fp8-linear-attention", ON_OFF, "on", "The same for the delta net's projections."
    )
    fp8_scales: str = _entry(
        "--fp8-scales", choice("amax", "pow2", "best"), "amax", "How the weights' scales are chosen."
    )
    threads: int | None = _entry(
        "--threads", integer(1, 1024), None, "CPU threads. Default: one per physical core.", llama="-t --threads"
    )
    cache_dir: Path = _entry(
        "PFLASH_CACHE_DIR", PATH, None, "Where converted models are kept. Default: pflash in the XDG cache folder."
    )

    cache_slots: int = _entry(
        "--prefix-cache-slots", integer(0), "32", "How many snapshots of the target are kept; 0 turns caching off."
    )
    cache_mib: int | None = _entry(
        "--prefix-cache-max-mib",
        integer(0),
        None,
        "Their size; 0 sets no limit of its own. Default: as the memory plan allows.",
    )
    catch_up: bool = _entry(
        "--catch-up PFLASH_CATCH_UP",
        ON_OFF,
        "on",
        "While idle, prefill what each conversation's next turn will begin with, uncompressed. Not in the proxy.",
    )
    disk_folder: Path | None = _entry(
        "--kv-cache-dir", or_off(PATH), "off", "Where snapshots and views are saved, so that they survive a restart."
    )
    disk_megabytes: int = _entry(
        "--kv-cache-budget", integer(1), "131072", "The most that the saved files may take, in MB."
    )
    disk_hours: float = _entry(
        "--kv-cache-ttl", NUMBER, "72", "Hours after which an unused file expires; 0 means never."
    )
    disk_least_tokens: int = _entry("--kv-cache-min-tokens", integer(1), "512", "Shorter snapshots are not saved.")
    disk_flush_seconds: float = _entry(
        "--kv-cache-shutdown-flush", SECONDS, "120", "How long shutdown waits for saving to finish."
    )
    drafter_sessions: int = _entry(
        "PFLASH_DRAFTER_SESSIONS", integer(0, cap=16), "2", "How many conversations the drafter can resume."
    )
    view_trace: Path | None = _entry(
        "PFLASH_VIEW_TRACE_PATH", PATH, None, "A JSONL file that gets a record of every request, with the served text."
    )
    drafter_device: str | None = _entry(
        "--prefill-drafter-device",
        DEVICE,
        None,
        "Another card of the same kind as an explicit --target-device. Default: as --draft-device.",
    )
    residency: str = _entry(
        "--draft-residency",
        choice("auto", "persistent", "request-scoped"),
        "auto",
        "Whether the drafter and its sessions stay on the device. auto keeps what fits, and nothing when parking.",
    )
    lazy_draft: bool = _entry("--lazy-draft", BOOLEAN, "0", "The same as request-scoped.")
    trim_pool: bool = _entry(
        "PFLASH_DRAFTER_TRIM_POOL", BOOLEAN, "1", "Free the drafter's scratch memory after scoring."
    )
    offload_pinned: bool = _entry(
        "PFLASH_SESSION_OFFLOAD_PINNED",
        BOOLEAN,
        "0",
        "What drafter sessions move to the host lies in pinned memory, not in ordinary.",
    )
    selection_trace: Path | None = _entry(
        "PFLASH_TRACE_PATH", PATH, None, "A JSONL file that gets a record of every strict selection, for pflash replay."
    )
    trace_logits: bool = _entry(
        "PFLASH_TRACE_REQUEST_LOGITS", BOOLEAN, "0", "Add the request probe's logits to that record."
    )
    feature_trace: Path | None = _entry(
        "PFLASH_TRACE_REQUEST_FEATURES", PATH, None, "A binary file that gets the request probe's inputs and logits."
    )
    stage2_trace: Path | None = _entry(
        "PFLASH_TRACE_STAGE2_FEATURES", OUTPUT_PATH, None, "A binary file that gets stage 2's inputs and logits."
    )
    grid_file: Path | None = _entry(
        "PFLASH_QUERY_GRID", PATH, None, "A JSON file of query configurations to try on every drafter pass."
    )
    grid_output: Path | None = _entry("PFLASH_QUERY_GRID_OUT", PATH, None, "The JSONL file that gets their results.")
    oracle_folder: Path | None = _entry(
        "PFLASH_QUERY_ORACLE_DIR", PATH, None, "The labelled queries for the grid's oracle mode; results go there too."
    )

    # From here on, a setting shapes views, and so is part of a saved view's identity.
    enabled: bool = _entry("--pflash", ON_OFF, "off", "Compress long prompts.")
    drafter: str | None = _entry(
        "--prefill-drafter", MODEL, None, "The model that scores the prompt. Default: the one for the target's family."
    )
    encoder: str | None = _entry(
        "--prefill-encoder PFLASH_ENCODER",
        or_off(MODEL),
        "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "The model that judges requests, ranks by meaning and serves embeddings. Without one, prose stays whole.",
    )
    profile: str | None = _entry(
        "--pflash-profile",
        choice("builtin", "release"),
        None,
        "Which column of defaults applies. Default: release.",
    )
    threshold: int = _entry(
        "--prefill-threshold",
        integer(0),
        "32000",
        "Compress from this many droppable tokens on. Default: 16384, or a quarter of the context if that is less.",
        release="16384",
    )
    keep_ratio: float = _entry(
        "--prefill-keep-ratio",
        RATIO,
        "0.05",
        "The share of unpinned tokens to keep. Default: the profile's curve decides.",
    )
    curve: Curve | None = _entry(
        "--prefill-curve",
        CURVE,
        None,
        "The keep ratio by prompt length, linear between points. It wins over the ratio.",
        release="16384:0.315 32768:0.270 65536:0.270 120000:0.225",
    )
    skip_park: bool = _entry(
        "--prefill-skip-park",
        BOOLEAN,
        "0",
        "Never take the target off the GPU for scoring. Without this, it leaves only if both models do not fit.",
    )
    fail_closed: bool = _entry(
        "PFLASH_FAIL_CLOSED", BOOLEAN, "0", "Answer a failed compression with an error, not from the raw prompt."
    )
    safeguards: bool = _entry(
        "PFLASH_SAFEGUARDS",
        BOOLEAN,
        "0",
        "Drop text only if the request does not need it. 0 takes every request for a lookup, and keeps by score alone.",
        release="1",
    )
    skeleton_tokens: int = _entry(
        "PFLASH_CHAT_SKELETON_TOKENS",
        integer(0, cap=2**20),
        "256",
        "User and assistant messages up to this length are kept whole.",
    )
    history_queries: int = _entry(
        "PFLASH_CHAT_HISTORY_QUERIES", integer(0, cap=8), "3", "How many earlier questions also score the prompt."
    )
    mode: str | None = _entry(
        "PFLASH_SELECT_MODE",
        choice("budget_only", "top_p", "top_k"),
        None,
        "Turns strict selection on, and says what ends it besides the budget. Unset: legacy selection.",
        release="budget_only",
    )
    segments: str = _entry(
        "PFLASH_SELECT_SEGMENTS",
        choice("auto", "fixed", "probe"),
        "auto",
        "auto uses the segment probe if it finds boundaries; else the text's own ends (built-in: a grid, as fixed).",
        release="probe",
    )
    top_p: float = _entry("PFLASH_SELECT_TOP_P", RATIO, "0.95", "The share of the optional scores at which top_p ends.")
    top_k: int | None = _entry("PFLASH_SELECT_TOPK", integer(1), None, "How many optional segments top_k keeps.")
    scorer: str = _entry(
        "PFLASH_SELECT_SCORER",
        choice("head", "legacy", "split"),
        "head",
        "The attention-mass head, the drafter's real attention, or one after the other.",
    )
    split: float = _entry("PFLASH_SELECT_SPLIT", FRACTION, "0.5", "The head's share of the budget under split.")
    legacy_scorer: bool = _entry("PFLASH_QWEN35_LEGACY_SCORER", BOOLEAN, "0", "The same as the legacy scorer.")
    anchor_radius: int | None = _entry(
        "PFLASH_COMPRESS_ANCHOR_RADIUS",
        integer(0),
        None,
        "Legacy selection: chunks kept on either side of an anchor. Default: 2, 4 or 8, by length.",
    )
    anchor_hits: int | None = _entry(
        "PFLASH_COMPRESS_MAX_ANCHOR_HITS",
        integer(0),
        None,
        "Legacy selection: a phrase found more often is no anchor. Default: 8, 16 or 32, by length.",
    )
    strategy: str = _entry(
        "PFLASH_SELECT_STRATEGY",
        choice("segments", "fold"),
        "segments",
        "fold completes the best segments to their functions, records or sections.",
    )
    fold_anchors: int = _entry("PFLASH_SELECT_FOLD_K", integer(1), "20", "How many segments fold completes.")
    fold_cap: int = _entry("PFLASH_SELECT_FOLD_CAP", integer(1), "1500", "The longest block that fold keeps whole.")
    fold_head: int = _entry("PFLASH_SELECT_FOLD_HEAD", integer(0), "150", "What it keeps of a longer one.")
    fold_paragraphs: bool = _entry(
        "PFLASH_SELECT_FOLD_PARAGRAPHS", BOOLEAN, "1", "Paragraphs are blocks, in text without records or headings."
    )
    segment_tokens: int | None = _entry(
        "PFLASH_SELECT_CHUNK_SIZE",
        integer(1),
        None,
        "The longest segment. Built-in: 128 under 500 prompt tokens, 512 under 3000, else 1024.",
        release="256",
    )
    segment_score: str = _entry(
        "PFLASH_SELECT_SCORE",
        choice("auto", "sum", "density"),
        "auto",
        "Rank segments by their mass, or by mass per token. auto is sum on a grid, else density.",
        release="density",
    )
    paragraph_join: bool = _entry(
        "PFLASH_SELECT_PARAGRAPH_JOIN", BOOLEAN, "1", "Put a blank line where text was left out.", release="0"
    )
    query_tokens: int = _entry(
        "PFLASH_SELECT_QUERY_TOKENS",
        integer(1, 512),
        "8",
        "How much of the end of a user turn is its question.",
        release="128",
    )
    query_parser: str = _entry(
        "PFLASH_SELECT_QUERY_PARSER",
        choice("arbitrary_tail", "latest_user", "probe"),
        "arbitrary_tail",
        "The prompt's last token, the end of the latest user turn, or what the request probe finds. Assets may choose.",
    )
    query_head: bool = _entry(
        "PFLASH_SELECT_QUERY_HEAD",
        BOOLEAN,
        "0",
        "The prose before and after pasted material also scores the prompt.",
        release="1",
    )
    query_head_tokens: int = _entry(
        "PFLASH_SELECT_QUERY_HEAD_TOKENS", integer(2, 512), "256", "The cap on the prose before."
    )
    query_tail_tokens: int = _entry(
        "PFLASH_SELECT_QUERY_TAIL_TOKENS", integer(2, 512), "256", "The cap on the prose after."
    )

    head_file: Path | None = _entry("PFLASH_SCORING_HEAD_GGUF", PATH, None, "A trained scoring head.")
    segment_probe_file: Path | None = _entry(
        "PFLASH_SEGMENT_PROBE_GGUF", PATH, None, "A probe that finds where segments start."
    )
    request_probe_file: Path | None = _entry(
        "PFLASH_REQUEST_PROBE_GGUF", PATH, None, "A probe that finds the user's own request."
    )
    stage2_file: Path | None = _entry(
        "PFLASH_REQUEST_STAGE2_GGUF", PATH, None, "A combiner that adds what the request refers back to."
    )
    reranker_file: Path | None = _entry(
        "PFLASH_RERANKER_GGUF", PATH, None, "A reranker for the encoder, in place of the bundled one."
    )
    query_probe: bool = _entry(
        "PFLASH_SELECT_QUERY_PROBE", BOOLEAN, "0", "Take the query from the request probe.", release="1"
    )
    probe_stub: bool = _entry(
        "PFLASH_SELECT_QUERY_PROBE_STUB", BOOLEAN, "0", "For tests: a request probe that never finds anything."
    )
    policy_file: Path | None = _entry(
        "PFLASH_REQUEST_PROBE_POLICY", PATH, None, "A JSON file that overrides when the request probe abstains."
    )
    recency_pin: int | None = _entry(
        "PFLASH_SELECT_QUERY_PROBE_RECENCY_PIN",
        integer(0, 4096),
        None,
        "Tokens pinned at the end of the latest user message. Default: the probe's.",
    )
    query_candidates: int = _entry(
        "PFLASH_QUERY_CANDIDATES",
        integer(0, 8),
        "0",
        "How many messages contribute their most request-like units as queries.",
        release="1",
    )
    query_pin: int = _entry(
        "PFLASH_QUERY_PIN",
        integer(0, 4096),
        "0",
        "Tokens of the latest user message's most request-like units to pin.",
        release="512",
    )
    unit_score: str = _entry(
        "PFLASH_QUERY_UNIT_SCORE", choice("max", "mean"), "max", "A unit's score, from its tokens' logits."
    )
    aggregation: str = _entry(
        "PFLASH_QUERY_AGG", choice("softmax", "wmax"), "softmax", "Add the weighted masses, or take their largest."
    )
    temperature: float = _entry("PFLASH_QUERY_TEMP", POSITIVE, "1", "Of the softmax that weighs the candidates.")
    null_margin: float = _entry(
        "PFLASH_QUERY_NULL_MARGIN",
        NUMBER,
        "0",
        "The latest user message is no candidate if its best unit stands out less.",
    )
    extent: float | None = _entry(
        "PFLASH_QUERY_EXTENT",
        or_word(NUMBER, "gap"),
        "gap",
        "A query has the units this close to the best, or those above the largest drop.",
    )
    pin_margin: float | None = _entry("PFLASH_QUERY_PIN_MARGIN", or_word(MARGIN, "gap"), "gap", "The same for the pin.")
    window_weight: float | None = _entry(
        "PFLASH_QUERY_TW",
        or_word(FRACTION, "score"),
        "0.5",
        "The query windows' weight beside the candidates; score makes them one more candidate.",
    )
    end_weight: float = _entry("PFLASH_QUERY_END", FRACTION, "0.25", "The weight of the main window's last token.")
    identifier_query: str = _entry(
        "PFLASH_EVAL_REF_IDENT_QUERY",
        choice("off", "heur"),
        "off",
        "heur takes the query from the identifiers in the last three turns.",
    )
    fallback_spread: float | None = _entry(
        "PFLASH_FALLBACK_SPREAD",
        or_off(NUMBER, "", "0"),
        "off",
        "Serve the raw prompt if a whole-prompt selection's scores are at least this spread out. Heads may choose.",
        release="0.11",
    )
    adaptive_budget: bool = _entry(
        "PFLASH_ADAPTIVE_BUDGET",
        BOOLEAN,
        "0",
        "Keep more when relevance is spread out, unless a ratio or a curve is given. A trained head turns it on.",
    )

    unified_view: bool = _entry(
        "PFLASH_UNIFIED_VIEW", BOOLEAN, "1", "Page long messages one by one. 0 selects the chat view."
    )
    region_tools: tuple[str, ...] = _entry(
        "PFLASH_REGION_TOOLS", TOOL_NAMES, "*", "The tools whose results may be paged."
    )
    recall: bool = _entry("PFLASH_RECALL", BOOLEAN, "1", "Bring omitted text back when a later turn needs it.")
    recall_gate: float | None = _entry(
        "PFLASH_RECALL_GATE",
        or_off(SHARE),
        "0.075",
        "Recall until the omitted text has less than this share of the mass. off fills every cap.",
    )
    recall_floor: float = _entry(
        "PFLASH_RECALL_FLOOR",
        NUMBER,
        "0",
        "Only mass above this many times the mean density counts as missing. Without a head file: 1.25.",
    )

    admission: str = _entry(
        "PFLASH_ADMISSION",
        choice("length", "cache"),
        "length",
        "Whether the chat view counts all droppable tokens, or only the uncached ones.",
        release="cache",
    )
    chat_view: bool = _entry(
        "PFLASH_CHAT_VIEW", BOOLEAN, "1", "The chat view appends to what it served. 0 selects afresh every time."
    )
    chat_recall: bool = _entry(
        "PFLASH_CHAT_RECALL", BOOLEAN, "1", "The chat view quotes what a fresh selection would add."
    )
    compress_new_tokens: int = _entry(
        "PFLASH_CHAT_COMPRESS_NEW_TOKENS",
        integer(1, cap=2**30),
        "16384",
        "From this length on, the chat view compresses what it appends.",
    )
    rebuild_ratio: float = _entry(
        "PFLASH_CHAT_REBUILD_RATIO",
        NUMBER,
        "2",
        "A chat view this many times as long as a fresh selection is rebuilt; 0 means never.",
    )
    rebuild_tokens: int = _entry(
        "PFLASH_CHAT_REBUILD_MIN_TOKENS",
        integer(0, cap=2**30),
        "0",
        "A shorter chat view is not rebuilt for that reason.",
        release="65536",
    )
    arrive: bool = _entry(
        "PFLASH_ARRIVE",
        BOOLEAN,
        "0",
        "Under cache admission, the chat view compresses a long new tail on its own.",
        release="1",
    )
    agent_paste: bool = _entry(
        "PFLASH_AGENT_PASTE",
        BOOLEAN,
        "0",
        "Under cache admission, the chat view compresses a long final user message even in a tool session.",
    )
    hot_messages: int = _entry(
        "PFLASH_FREEZE_HOT_WINDOW",
        INTEGER,
        "2",
        "How many of the last messages FlowKV leaves whole; 0 or less means 2.",
    )

    # Worked out while resolving.
    user_set: frozenset[str] = frozenset()  # field names
    stands_alone: bool = False  # no turn follows, and the chat comes back with its gaps marked, but without notes
    retired: tuple[tuple[str, bool], ...] = ()  # switches that were given and no longer exist; see `view_fingerprint`

    @property
    def scorer_in_use(self) -> str:
        return "legacy" if self.mode is None or self.legacy_scorer else self.scorer

    @property
    def api_keys(self) -> list[str]:
        return self.api_key.get_secret_value().split() if self.api_key else []

    @property
    def catches_up(self) -> bool:
        return self.catch_up and self.cache_slots > 0 and not self.upstream

    @property
    def ratio_is_explicit(self) -> bool:
        return not self.user_set.isdisjoint({"keep_ratio", "curve"})

    @property
    def uses_unified_view(self) -> bool:
        return self.unified_view and self._selects_segments_by_head

    @property
    def uses_experiments(self) -> bool:
        is_usual = self.uses_unified_view and self.identifier_query == "off"
        return not is_usual or any((self.probe_stub, self.stage2_file, self.grid_file))

    @property
    def _selects_segments_by_head(self) -> bool:
        return self.scorer_in_use == "head" and self.strategy == "segments"


_NO_EFFECT_ON_VIEWS = {"enabled", "drafter", "skip_park", "fail_closed", "safeguards"}  # a view records the last
TABLE: dict[str, Entry] = {item.name: item.metadata["entry"] for item in fields(Settings) if item.metadata}
SHAPING_VIEWS = list(TABLE)[list(TABLE).index("enabled") :]
COMMON = {  # what --help shows, by topic
    "serving": ("host", "port", "model_name", "api_key", "inspect"),
    "compression": ("enabled", "drafter", "threshold", "keep_ratio"),
    "memory and speed": ("device", "max_context", "memory_limit", "parallel", "speculator", "disk_folder"),
    "in front of another server": ("upstream", "upstream_key", "upstream_model"),
}


def view_fingerprint(settings: Settings) -> str:
    """Names only what the user chose, so that it stays the same when a later release adds settings.

    Saved views are filed under it, so it still has what 0.1.0 put in and what no longer shapes a view: whether the
    drafter was named, and the retired switches.
    """
    chosen = {
        name: getattr(settings, name) for name in SHAPING_VIEWS if name in settings.user_set - _NO_EFFECT_ON_VIEWS
    }
    return json.dumps(
        ["drafter" not in settings.user_set, chosen | dict(settings.retired)], sort_keys=True, default=str
    )
