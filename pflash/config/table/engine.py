"""Devices, memory, speculation, caches and traces."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pflash.config.table.entry import entry
from pflash.config.values import (
    BOOLEAN,
    DEVICE,
    DEVICES,
    KV_TYPE,
    METADATA,
    MODEL,
    NUMBER,
    ON_OFF,
    OUTPUT_PATH,
    PATH,
    SECONDS,
    SHARES,
    SIZE,
    choice,
    integer,
    or_off,
)


@dataclass(frozen=True)
class EngineSettings:
    metadata: dict[str, Any] | None = entry(
        "--override-kv",
        METADATA,
        None,
        "Replaces keys of the target's file. One that starts with rope. needs no prefix.",
        llama="--override-kv",
    )
    gpu_layers: int | None = entry(
        "--gpu-layers",
        integer(0),
        None,
        "How many blocks lie wholly on the card; 0 means the CPU. Default: all.",
        llama="-ngl --n-gpu-layers --gpu-layers",
    )
    chunk: int | None = entry(
        "--chunk",
        integer(1, 65536),
        None,
        "Tokens per prefill pass. Default: 8192 on a GPU, more with room or less to fit; 512 on the CPU.",
        llama="-ub --ubatch-size",
    )
    device: str = entry(
        "--target-device LUCE_TARGET_DEVICE",
        DEVICES,
        "auto",
        "Where the models run: cpu, cuda:N or hip:N, or several with commas. auto takes as few cards as fit.",
    )
    tensor_split: tuple[float, ...] | None = entry(
        "--tensor-split",
        SHARES,
        None,
        "Each device's share of the blocks, such as 3,1. Default: by their free memory.",
        llama="-ts --tensor-split",
    )
    host_blocks: int | None = entry(
        "--host-blocks",
        integer(0),
        None,
        "How many blocks keep their weights, or in a mixture their experts, in host memory. Default: as few as fit.",
        llama="-ncmoe --n-cpu-moe -ncffn --n-cpu-ffn",
    )
    memory_limit: int | None = entry(
        "--device-memory-limit", SIZE, None, "The most to use of each device, the driver's share included."
    )
    gpu_kernels: str = entry(
        "--gpu-kernels PFLASH_GPU_KERNELS",
        choice("fastest", "common", "portable"),
        "fastest",
        "common makes an H100 run the kernels of other NVIDIA cards, and portable makes any run those of AMD cards.",
    )
    parallel: int | None = entry(
        "--parallel",
        integer(1, 64),
        None,
        "How many requests run at once, or one more if short and long prompts meet. Default: 4, or fewer to fit.",
        llama="-np --parallel",
    )
    speculator: str = entry(
        "--speculator",
        choice("auto", "off", "lookup", "draft", "mtp"),
        "auto",
        "What guesses the next tokens. auto is draft with --draft, else mtp if the file has it, else lookup.",
    )
    draft: str | None = entry(
        "--draft",
        MODEL,
        None,
        "The draft model, or a DFlash draft, which guesses tokens. Default: the drafter's file.",
        llama="-md --model-draft --spec-draft-model",
    )
    draft_device: str | None = entry(
        "--draft-device",
        DEVICE,
        None,
        "The draft model's card, of the same kind as the target's, which is the default.",
    )
    key_type: str | None = entry(
        "--cache-type-k",
        KV_TYPE,
        None,
        "How the target's keys are stored. Default: f16, or q8_0 if that is needed to fit.",
        llama="-ctk --cache-type-k",
    )
    value_type: str | None = entry(
        "--cache-type-v", KV_TYPE, None, "The same for its values.", llama="-ctv --cache-type-v"
    )
    int8_prefill: str = entry(
        "--int8-prefill",
        choice("auto", "on", "off"),
        "auto",
        "Multiply in 8-bit integers in a card's long prefills. auto does if a trial finds that faster.",
    )
    fp8_prefill: bool = entry("--fp8-prefill", ON_OFF, "off", "Multiply in 8-bit floats during the target's prefill.")
    fp8_weights: bool = entry("--fp8-weights", BOOLEAN, "0", "Store the target's 16-bit matrices as 8-bit floats.")
    fp8_head: bool = entry("--fp8-head", ON_OFF, "on", "Off keeps the output head in its own precision.")
    fp8_linear_attention: bool = entry(
        "--fp8-linear-attention", ON_OFF, "on", "The same for the delta net's projections."
    )
    fp8_scales: str = entry(
        "--fp8-scales", choice("amax", "pow2", "best"), "amax", "How the weights' scales are chosen."
    )
    threads: int | None = entry(
        "--threads", integer(1, 1024), None, "CPU threads. Default: one per physical core.", llama="-t --threads"
    )
    cache_dir: Path = entry(
        "PFLASH_CACHE_DIR", PATH, None, "Where converted models are kept. Default: pflash in the XDG cache folder."
    )

    cache_slots: int = entry(
        "--prefix-cache-slots", integer(0), "32", "How many snapshots of the target are kept; 0 turns caching off."
    )
    cache_mib: int | None = entry(
        "--prefix-cache-max-mib",
        integer(0),
        None,
        "Their size; 0 sets no limit of its own. Default: as the memory plan allows.",
    )
    catch_up: bool = entry(
        "--catch-up PFLASH_CATCH_UP",
        ON_OFF,
        "on",
        "While idle, prefill what each conversation's next turn will begin with, uncompressed. Not in the proxy.",
    )
    disk_folder: Path | None = entry(
        "--kv-cache-dir", or_off(PATH), "off", "Where snapshots and views are saved, so that they survive a restart."
    )
    disk_megabytes: int = entry(
        "--kv-cache-budget", integer(1), "131072", "The most that the saved files may take, in MB."
    )
    disk_hours: float = entry(
        "--kv-cache-ttl", NUMBER, "72", "Hours after which an unused file expires; 0 means never."
    )
    disk_least_tokens: int = entry("--kv-cache-min-tokens", integer(1), "512", "Shorter snapshots are not saved.")
    disk_flush_seconds: float = entry(
        "--kv-cache-shutdown-flush", SECONDS, "120", "How long shutdown waits for saving to finish."
    )
    drafter_sessions: int = entry(
        "PFLASH_DRAFTER_SESSIONS", integer(0, cap=16), "2", "How many conversations the drafter can resume."
    )
    view_trace: Path | None = entry(
        "PFLASH_VIEW_TRACE_PATH", PATH, None, "A JSONL file that gets a record of every request, with the served text."
    )
    drafter_device: str | None = entry(
        "--prefill-drafter-device",
        DEVICE,
        None,
        "Another card of the same kind as an explicit --target-device. Default: as --draft-device.",
    )
    residency: str = entry(
        "--draft-residency",
        choice("auto", "persistent", "request-scoped"),
        "auto",
        "Whether the drafter and its sessions stay on the device. auto keeps what fits, and nothing when parking.",
    )
    lazy_draft: bool = entry("--lazy-draft", BOOLEAN, "0", "The same as request-scoped.")
    trim_pool: bool = entry(
        "PFLASH_DRAFTER_TRIM_POOL", BOOLEAN, "1", "Free the drafter's scratch memory after scoring."
    )
    offload_pinned: bool = entry(
        "PFLASH_SESSION_OFFLOAD_PINNED",
        BOOLEAN,
        "0",
        "What drafter sessions move to the host lies in pinned memory, not in ordinary.",
    )
    selection_trace: Path | None = entry(
        "PFLASH_TRACE_PATH", PATH, None, "A JSONL file that gets a record of every strict selection, for pflash replay."
    )
    trace_logits: bool = entry(
        "PFLASH_TRACE_REQUEST_LOGITS", BOOLEAN, "0", "Add the request probe's logits to that record."
    )
    feature_trace: Path | None = entry(
        "PFLASH_TRACE_REQUEST_FEATURES", PATH, None, "A binary file that gets the request probe's inputs and logits."
    )
    stage2_trace: Path | None = entry(
        "PFLASH_TRACE_STAGE2_FEATURES", OUTPUT_PATH, None, "A binary file that gets stage 2's inputs and logits."
    )
    grid_file: Path | None = entry(
        "PFLASH_QUERY_GRID", PATH, None, "A JSON file of query configurations to try on every drafter pass."
    )
    grid_output: Path | None = entry("PFLASH_QUERY_GRID_OUT", PATH, None, "The JSONL file that gets their results.")
    oracle_folder: Path | None = entry(
        "PFLASH_QUERY_ORACLE_DIR", PATH, None, "The labelled queries for the grid's oracle mode; results go there too."
    )
