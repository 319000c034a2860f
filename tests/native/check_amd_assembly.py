"""Compiles the matrix kernels for the AMD cards that ROCm 5.2 lacks, and checks that they use the matrix unit and keep
their values in registers.

    python tests/native/check_amd_assembly.py [COMPILER]

The compiler is clang 19 or later, with HIP's headers and ROCm's device libraries under /usr.
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "csrc"
WITH_MATRICES = {
    "gemm": ["gemm_kernel"],
    "attention": ["prefill_kernel", "decode_kernel"],
    "delta_scan": ["factor_kernel", "scan_kernel"],
    "encoding": ["both_ways_kernel"],
    "integer_product": ["integer_kernel"],
    "mass": ["logits_kernel"],
}
CHECKS = [(name, "gfx1201") for name in WITH_MATRICES] + [("gemm", "gfx1100"), ("mass", "gfx1151")]
CHECKS += [("integer_product", "gfx1100"), ("integer_product", "gfx942")]


def matrix_instruction(name, architecture):
    if name != "integer_product":
        return "v_wmma_f32_16x16x16_f16"
    return "v_mfma_i32_16x16x32_i8" if architecture == "gfx942" else "v_wmma_i32_16x16x16_iu8"


def faults(name, architecture):
    compiler = sys.argv[1] if sys.argv[1:] else "clang++-19"
    (libraries,) = Path("/usr/lib").glob("*/amdgcn/bitcode")
    # These libraries may predate the architecture, so they are linked by hand, as for the newest that they know.
    linked = ["hip", "ocml", "ockl", "oclc_isa_version_1030", "oclc_abi_version_400"]
    linked += [
        f"oclc_{option}_off"
        for option in ("daz_opt", "unsafe_math", "finite_only", "wavefrontsize64", "correctly_rounded_sqrt")
    ]
    command = [
        compiler,
        "-x",
        "hip",
        "-std=c++17",
        "-O3",
        "--rocm-path=/usr",
        "-nogpulib",
        "--offload-device-only",
        "-S",
    ]
    for library in linked:
        command += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", f"{libraries / library}.bc"]
    command += [
        f"--offload-arch={architecture}",
        "-DPFLASH_HIP",
        f"-I{SOURCES}",
        "-w",
        "-o",
        "-",
        SOURCES / f"gpu/{name}.cu",
    ]
    assembly = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    kernels = re.findall(r"(?ms)^(_Z\w+):(.*?); NumVgprs: (\d+).*?; ScratchSize: (\d+)", assembly)
    found = [
        f"no {wanted}" for wanted in WITH_MATRICES.get(name, ()) if not any(wanted in kernel[0] for kernel in kernels)
    ]
    instruction = matrix_instruction(name, architecture)
    for symbol, body, registers, scratch in kernels:
        if any(wanted in symbol for wanted in WITH_MATRICES.get(name, ())) and instruction not in body:
            found.append(f"{symbol} has no {instruction}")
        if int(scratch):
            found.append(f"{symbol} spills {scratch} bytes at {registers} registers")
    print(f"{name}.cu for {architecture}: {len(kernels)} kernels, at most {max(int(k[2]) for k in kernels)} registers")
    return [f"{name}.cu for {architecture}: {fault}" for fault in found]


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        sys.exit("\n".join(fault for found in pool.map(faults, *zip(*CHECKS, strict=True)) for fault in found) or 0)
