"""Flags of other servers that we do not have, by pattern, so that a launch script is told the nearest thing."""

import re

_ELSEWHERE = "put luce_server in front of llama-server with --prefill-upstream-base"
SAMPLERS = "the samplers here are --temp, --top-k, --top-p, --min-p and the three penalties, in a fixed order"

_LLAMA_SERVER = {
    r"-mmu|--mmproj-url|--vision-.*": "name a file or an hf: repository with --mmproj",
    r"-mmdev|--mmproj-.*|--mtmd-.*": "leave it out; images are encoded one at a time, on the target's first device",
    r"--media-path": "the server opens no path that a request names; send images as data URLs",
    r"--video-.*": f"for video, {_ELSEWHERE}",
    r"--samplers|--sampl\w+-seq": SAMPLERS,
    r"-l|--logit-bias": "send logit_bias in each request",
    r"-r|--reverse-prompt": "send stop in each request",
    r"--ignore-eos": "send ignore_eos in each request",
    r"--prefill-assistant": "send continue_final_message in each request",
    r"--reasoning-budget-message": "--reasoning-budget ends the reasoning without one",
    r"--chat-template|--no-jinja": "the model's own Jinja template is used, or the one in --chat-template-file",
    r"--skip-chat-parsing|-sp|--special": "/completion gives a reply unparsed, and its token ids with return_tokens",
    r"--context-shift": "--pflash on shortens a conversation that outgrows the context",
    r"-nkvo|--no-kv-offload": "the KV cache stays with the model; -ctk q8_0 -ctv q8_0 about halves it",
    r"-fitt|--fit-target": "use --device-memory-limit",
    r"-fitc|--fit-ctx|--kv-unified-per-slot": "use --max-ctx, which is the context of each request",
    r"-otd|-n?cmoed|-lc[sd]|--lookup-cache-.*|--spec-.*|--.*-draft": "see --speculator and --draft-device",
    r"-Cr?b?d?|--cpu-(mask|range|strict).*": "start the server under taskset",
    r"--slot-save-path": "--kv-cache-dir saves and restores the caches by itself",
    r"--embeddings?|--rerank(ing)?|--pooling|--embd-.*": (
        "leave it out; /v1/embeddings and /v1/rerank are always on, and use the model of --prefill-encoder"
    ),
    r"-mu|--model-url|-dr|--docker-repo|--fim-.*|--gpt-oss-.*": "name a file with -m, or a repository with -hf",
    r"-hft|--hf-token": "set HF_TOKEN",
    r"--offline": "set HF_HUB_OFFLINE=1. A model that is on disk starts without the network anyway",
    r"-cl|--cache-list": "run `hf cache ls`",
    r"--models-.*": "a server has one model; llama-swap switches between servers",
    r"--lora.*": "merge the adapter into the model first, as llama-export-lora does",
    r"--ssl-.*|--api-prefix|--reuse-port|--connect.*": "put a reverse proxy in front",
    r"--cors-.*|--no-cors-credentials": "use --allow-origin",
    r"--log-(file|jsonl)": "the log is plain text on stderr; redirect that",
    r"--path|--(web)?ui-.*|--tools.*|--mcp-.*|-ag|--agent": "the chat page is fixed, and runs no tools",
    r"--check-tensors": "a file's structure is always checked, and weights that are not finite fail the request",
    r"--usage|--completion-bash|--license": "see --help",
    r"--rpc|--control-vector.*|--spm-infill": f"for that, {_ELSEWHERE}",
    r"-mv|-hf[rf]?v|--hf-\w+-v|--model-vocoder|--tts-.*": f"for speech, {_ELSEWHERE}",
}

_LUCEBOX = {
    r"draft-.*|ddtree.*|specla.*|.*rollback.*": "see --speculator",
    r"max-concurrency": "use --parallel",
    r"fa-window|kvflash.*": "attention is always full",
    r"no-cors": "web pages are refused unless --allow-origin names them",
    r"prefill-compression": "use --pflash on",
    r"prefill-cache-slots|agent-turn-cache": "there is one prefix cache; see --prefix-cache-slots",
    r"no-kv-cache": "nothing is saved without --kv-cache-dir",
    r"kv-cache-(interval|cold-max)|disk-prefix-cache.*": "--kv-cache-dir saves every snapshot and view",
    r"profile": "see /status and /metrics",
    r"target-(devices|split.*|layer-split)": "see --target-device and --tensor-split",
    r"peer-access|.*ipc.*|paged-.*|(moe|ds4|spark).*": ("for that, put another engine behind --prefill-upstream-base"),
}


def instead_of(flag: str) -> str | None:
    """For a flag that is neither ours nor has a rule."""
    patterns = _LLAMA_SERVER | {f"--({pattern})": instead for pattern, instead in _LUCEBOX.items()}
    return next((instead for pattern, instead in patterns.items() if re.fullmatch(pattern, flag)), None)
