"""The share of multiply-add peak that llvm-mca gives the inner loops of the NEON tiles. A model, and not a timing.

python benchmarks/arm_model.py [--show]
"""

import argparse
import re
import subprocess
from dataclasses import replace

from ferrule.backends.cpu.kernels.gemm import types as dot
from ferrule.backends.cpu.kernels.gemm.microkernel import choose_tile, emit_microkernel
from ferrule.ir.types import FLOAT32
from ferrule.llvm import jit
from ferrule.llvm.target import portable_target

TRIPS = 200
PROCESSORS = {"neoverse-n1": "+neon,+dotprod", "neoverse-v1": "+neon,+dotprod,+i8mm,+bf16,-sve"}
# The instruction, its arithmetic, and the feature that it needs.
PRODUCTS = [
    ("fmla", dot.GemmTypes.plain(FLOAT32), "neon"),
    ("sdot", dot.SIGNED_QUADS, "dotprod"),
    ("smmla", dot.SIGNED_OCTETS, "i8mm"),
    ("bfmmla", dot.BFLOAT_QUADS, "bf16"),
]


def inner_loop(assembly, instruction):
    """The instructions of the loop that has most of this one."""
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?^\t(?:b\.\w+|cbn?z)\t[^\n]*\1$)", assembly, re.M | re.S)
    body = max((body for _, body in loops), key=lambda body: body.count(f"\t{instruction}\t"))
    return [line for line in body.splitlines() if re.match(r"\t[a-z]", line)]


def cycles(lines, processor, program):
    command = [program, "-mtriple=aarch64", f"-mcpu={processor}", f"-iterations={TRIPS}"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / TRIPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="the program, of version 17 or later")
    parser.add_argument("--show", action="store_true", help="print the loops")
    options = parser.parse_args()
    version = subprocess.run([options.mca, "--version"], capture_output=True, text=True, check=True).stdout
    if int(re.search(r"version (\d+)", version)[1]) < 17:
        parser.error(f"{options.mca} would model both processors as a Cortex-A57; install llvm-19")
    for processor, features in PROCESSORS.items():
        target = replace(portable_target("neon"), processor=processor, features=features)
        for instruction, arithmetic, feature in PRODUCTS:
            if not target.has(feature):
                continue
            tile = choose_tile(target, arithmetic, 1024).fetching(8)
            loop = inner_loop(jit.assembly(emit_microkernel(tile, tile.width, target), target), instruction)
            products = [line for line in loop if line.startswith(f"\t{instruction}\t")]
            # The peak is that of the same count of products alone, with enough sums that none waits for another.
            alone = [
                re.sub(r"v\d+(\.\w+), v\d+(\.\w+), v\d+", rf"v{n % 30}\1, v30\2, v31", products[0]) for n in range(30)
            ]
            peak = cycles(alone, processor, options.mca) / len(alone) * len(products)
            taken = cycles(loop, processor, options.mca)
            print(
                f"{processor}  {instruction:6}  {tile.rows}x{tile.width} tile  {len(products)} of {len(loop)} "
                f"instructions  {taken:5.1f} cycles  {peak / taken:.0%} of peak"
            )
            if options.show:
                print("\n".join(loop))


if __name__ == "__main__":
    main()
