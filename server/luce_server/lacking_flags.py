"""Flags of Lucebox's server that we do not have, so that a launch script is told why it fails."""

import argparse
import re

_INSTEAD = {
    r"draft-(?!device|residency).*|ddtree.*|specla.*|.*rollback.*": "see --speculator",
    r"max-concurrency": "use --parallel",
    r"fa-window|kvflash.*": "attention is always full",
    r"no-cors": "web pages are refused unless --allow-origin names them",
    r"prefill-compression": "use --pflash on",
    r"prefill-cache-slots|agent-turn-cache": "there is one prefix cache; see --prefix-cache-slots",
    r"no-kv-cache": "nothing is saved without --kv-cache-dir",
    r"kv-cache-(interval|cold-max)|disk-prefix-cache.*": "--kv-cache-dir saves every snapshot and view",
    r"profile": "see /status and /metrics",
    r"target-(devices|split.*|layer-split)|peer-access|.*ipc.*|paged-.*|(moe|ds4|spark).*|mmproj.*": (
        "for that, put another engine behind --prefill-upstream-base"
    ),
}


def refuse_lacking_flags(parser: argparse.ArgumentParser, words: list[str]) -> None:
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        for pattern, instead in _INSTEAD.items():
            if re.fullmatch(pattern, flag[2:]):
                parser.exit(2, f"{parser.prog}: error: {flag} is not supported by this version: {instead}\n")
