"""The KL divergence of the INT8 prefill beside that of llama.cpp, on the same files and at the same positions.

Needs `pip install llama-cpp-python`. It must be built without BLAS, as it is by default, or it multiplies in F32 and
not with the integer kernels that it has on a GPU too. On a CPU, pflash runs the twin of its product.
"""

import argparse
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

from pflash import _native
from pflash.runtime.devices import physical_cores
from pflash_tools.kl.comparing import Compared, print_table, summarise
from pflash_tools.kl.predictions import Ids, Logprobs, Predictions, divergence, log_softmax
from pflash_tools.kl.running import Setting

WINDOW, SCORED, TOP = 1024, 512, 1024
PREFILL = _native.Phase.PREFILL


def llama_cpp_logprobs(model: Path, tokens: Ids, threads: int) -> Logprobs:
    peer = llama_cpp.Llama(str(model), n_ctx=WINDOW, logits_all=True, n_threads_batch=threads, verbose=False)
    windows = []
    for window in tokens:
        peer.reset()
        peer.eval(window.tolist())
        windows.append(log_softmax(peer.scores[WINDOW - SCORED : WINDOW].copy()))
    return np.concatenate(windows)


def expand_to_f32(model: Path, out: Path, threads: int) -> None:
    how = llama_cpp.llama_model_quantize_default_params()
    how.ftype, how.allow_requantize, how.nthread = llama_cpp.LLAMA_FTYPE_ALL_F32, True, threads
    if llama_cpp.llama_model_quantize(bytes(model), bytes(out), how):
        raise SystemExit(f"llama.cpp cannot expand {model}")


def compare(label: str, logprobs: Logprobs, reference: Predictions) -> Compared:
    ids = reference.ids.reshape(-1, TOP)
    divergences = divergence(reference.logprobs.reshape(-1, TOP), np.take_along_axis(logprobs, ids, -1))
    return Compared(label, divergences.reshape(-1, SCORED), float((logprobs.argmax(-1) == ids[:, 0]).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path, help="in BF16 or F16")
    parser.add_argument("quantised", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--threads", type=int, default=physical_cores())
    arguments = parser.parse_args()

    def setting(model: Path, integers: str = "off") -> Setting:
        return Setting(str(model), {"threads": str(arguments.threads), "int8_prefill": integers})

    unquantised = setting(arguments.original)
    tokens = unquantised.cut_windows(arguments.text.read_text(), arguments.windows, WINDOW)
    original = unquantised.predict(tokens, TOP, PREFILL)
    for model in arguments.quantised:
        theirs = llama_cpp_logprobs(model, tokens, arguments.threads)
        with tempfile.TemporaryDirectory() as folder:
            expand_to_f32(model, expanded := Path(folder, "expanded.gguf"), arguments.threads)
            unrounded = setting(expanded).predict(tokens, TOP, PREFILL)
        ours = np.concatenate(list(setting(model, "on").logprobs(tokens, SCORED, PREFILL)))
        for name, reference in (("the same weights in F32", unrounded), (arguments.original.name, original)):
            outcomes = [compare("llama.cpp", theirs, reference), compare("--int8-prefill on", ours, reference)]
            print_table(summarise(outcomes), f"{model.name}, against {name}")


if __name__ == "__main__":
    main()
