"""NVIDIA's assembler must accept every kernel. With `-s`, each test prints the registers and spills that it saw."""

import re
import subprocess

import numpy as np
import pytest
from support.cuda import networks
from support.cuda.running import EVERYTHING, from_wheel, graph_of, graphs_of
from support.op_rows.building import ROWS

import ferrule
from ferrule import ops
from ferrule.backends.gpu.cuda import device
from ferrule.backends.gpu.cuda.printer import KERNEL_NAME
from ferrule.backends.gpu.cuda.tensor_cores import gemm

pytestmark = pytest.mark.ptx
# Turing, Ampere, Ada, Hopper and both kinds of Blackwell.
CARDS = [75, 80, 89, 90, 100, 120] if EVERYTHING else [75, 90]
# In bytes. The assembler sometimes spills a word or two by choice; sums in memory would be hundreds.
MAX_SPILLED = 16


@pytest.fixture(params=CARDS, ids="sm_{}".format)
def assemble(request, install, monkeypatch, tmp_path):
    """A function from graphs to the bytes that each of their kernels spills."""
    ptxas, card = from_wheel("nvidia-cuda-nvcc-cu12", "bin/ptxas*"), request.param
    stand_in = install(capability=divmod(card, 10))
    monkeypatch.setattr(device, "verify", lambda *_: None)

    def assemble(graphs, **options):
        for graph in graphs:
            ferrule.compile(graph, "cuda", shapes={name: x.shape for name, x in graph.inputs.items()}, **options)
        # As one file, since the assembler is slow to start.
        parts = [ptx.partition(".address_size 64") for ptx in stand_in.kernels]
        bodies = [re.sub(rf"\b({KERNEL_NAME}|shared_)", rf"k{n}_\1", body) for n, (_, _, body) in enumerate(parts)]
        (tmp_path / "all.ptx").write_text("".join([*parts[0][:2], *bodies]))
        command = [ptxas, "-v", "-Werror", f"-arch=sm_{card}", "all.ptx"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        registers, spills = (
            [*map(int, re.findall(rf"(\d+) {what}", done.stderr))] for what in ("registers", "bytes spill st")
        )
        assert len(registers) == len(spills) == len(parts)
        most = f"at most {max(registers)} registers and {max(spills)} bytes spilled"
        print(f"{request.node.name}: {len(parts)} kernels, {most}")
        return spills

    assemble.number = CARDS.index(card)
    return assemble


@pytest.mark.parametrize("family", ROWS)
def test_rows(family, assemble):
    """A sample, which differs between the cards. FERRULE_CUDA_ALL=1 takes every row to each."""
    step = 1 if EVERYTHING else len(ROWS[family]) // 3 | 1
    rows = ROWS[family][assemble.number % step :: step]
    assert max(assemble(graph for _, graph, _ in graphs_of(rows))) <= MAX_SPILLED


def test_tensor_core_kernels_fit_in_registers(assemble, monkeypatch):
    def zeros(*shapes):
        return [np.zeros(shape, np.float16) for shape in shapes]

    def graphs():
        for tile in gemm.TILES if EVERYTHING else gemm.TILES[:1]:
            monkeypatch.setattr(gemm, "TILES", [tile])
            arrays = zeros((2, 64, 14, 14), (128, 64, 3, 3), (2, 128, 14, 14))
            yield graph_of(lambda x, w, y: ops.relu(ops.conv(x, w, before=1, after=1) + y), *arrays)[0]
        for width in (32, 64, 128) if EVERYTHING else (128,):
            yield graph_of(lambda x, mask: ops.attention(x, x, x, 0.1, mask), *zeros((4, 200, width), (200, 200)))[0]

    assert max(assemble(graphs())) <= MAX_SPILLED


@pytest.mark.skipif(not EVERYTHING, reason="whole networks need FERRULE_CUDA_ALL=1")
@pytest.mark.parametrize("name", networks.WHOLE)
def test_whole_networks_fit_in_registers(name, assemble):
    assert max(assemble([networks.WHOLE[name](np.float16, batch=64)[0]])) <= MAX_SPILLED
