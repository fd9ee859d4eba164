"""`ferrule quantize`, and the kernels that its files get."""

import re
import sys

import numpy as np
import onnx
import pytest
from support.quantizing import dense, op_types, residual, samples

from ferrule.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "dense.onnx")

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["ferrule", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed.err if status else printed.out

    return run


def kernels(command):
    return re.findall(r"= (Gemm[^(]*)\(", command("inspect small.onnx --graph plan"))


def test_static_from_a_folder(command, tmp_path):
    onnx.save(residual(), "residual.onnx")
    (tmp_path / "images").mkdir()
    (tmp_path / "images/._0.npz").write_bytes(b"left by a file manager")
    for number, feeds in enumerate(samples(1, 4, 12, 12)):
        np.savez(f"images/{number}.npz", **feeds)
    printed = command("quantize residual.onnx small.onnx --data images --calibration mse --max-error 0.5")
    assert re.search(r"size .* MB -> .*\ntime .* ms -> .*\nerror +0\.0\d+\nquantised +5 static\n", printed)
    assert ["int" in kernel for kernel in kernels(command)] == [True] * 5


def test_dynamic_with_made_up_inputs(command):
    assert "on made-up inputs" in command("quantize dense.onnx small.onnx --exclude third")
    assert op_types("small.onnx").count("MatMulInteger") == 2
    assert ["int" in kernel for kernel in kernels(command)] == [True, True, False]


def test_block_weights_stay_narrow(command):
    command("quantize dense.onnx small.onnx --bits 4")
    assert kernels(command)[:2] == ["Gemm 4-bit"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [("--max-error 0.1", "--data"), ("--data nowhere", "no samples at"), ("--data .", "has no samples")],
)
def test_errors(command, options, message):
    assert message in command(f"quantize dense.onnx small.onnx {options}", status=2)
