"""Times pflash and llama.cpp in turns, on the same file and cores.

Needs `pip install llama-cpp-python`, which compiles llama.cpp for this CPU. pflash is timed through its server;
llama.cpp through its library, with whichever attention setting is faster in each round.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import llama_cpp

from pflash.runtime.devices import physical_cores

REPLY_TOKENS = 64


def time_pflash(model: str, tokens: int, drafter: str | None) -> tuple[float, float]:
    command = [sys.executable, "-m", "pflash_tools", "bench", model, "--target-device", "cpu", "--json"]
    command += ["--tokens", str(tokens), "--reply-tokens", str(REPLY_TOKENS), "--speculator", "off"]
    command += ["--drafter", drafter] if drafter else []
    (row,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if drafter:
        print(f"{row['served_tokens']} tokens served, first token after {row['ttft_s']:.1f} s")
    return tokens / row["ttft_s"], row["decode_tok_s"]


def time_llama_cpp(model: str, tokens: int, flash_attention: bool) -> tuple[float, float]:
    threads = {"n_threads": physical_cores(), "n_threads_batch": physical_cores()}
    peer = llama_cpp.Llama(model, n_ctx=tokens + REPLY_TOKENS, flash_attn=flash_attention, verbose=False, **threads)
    peer.eval(list(range(100, 132)))  # maps the weights in
    peer.reset()
    started = time.perf_counter()
    peer.eval([100 + position % 1000 for position in range(tokens)])
    prefilled = time.perf_counter()
    for token in range(100, 100 + REPLY_TOKENS):
        peer.eval([token])
    return tokens / (prefilled - started), REPLY_TOKENS / (time.perf_counter() - prefilled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL.gguf")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--drafter", help="compress with it; the prefill ratio is then that of the first token")
    arguments = parser.parse_args()
    print(llama_cpp.llama_print_system_info().decode())

    ratios = []
    for _ in range(arguments.rounds):
        ours = time_pflash(arguments.model, arguments.tokens, arguments.drafter)
        settings = [time_llama_cpp(arguments.model, arguments.tokens, flash) for flash in (False, True)]
        theirs = [max(rates) for rates in zip(*settings, strict=True)]
        print(f"prefill {ours[0]:.1f} against {theirs[0]:.1f}; decode {ours[1]:.2f} against {theirs[1]:.2f} tokens/s")
        ratios.append((ours[0] / theirs[0], ours[1] / theirs[1]))
    prefill, decode = (statistics.median(column) for column in zip(*ratios, strict=True))
    print(f"median ratio: prefill {prefill:.2f}x, decode {decode:.2f}x")


if __name__ == "__main__":
    main()
