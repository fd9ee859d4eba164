"""ONNX's text forms, safetensors, and `ferrule convert`."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors import deserialize
from safetensors import numpy as peer
from support.models import floats
from support.processes import python
from support.sample_graphs import CONTROL_FEEDS, assert_identical, control_bytes, dense_bytes, run

import ferrule
from ferrule.errors import LimitError, ModelError, UnsupportedError
from ferrule.formats.safetensors import load_weights, read_safetensors, write_safetensors

FORMS = {"json": ".json", "textproto": ".textproto", "onnxtxt": ".onnxtxt"}


def as_text(form):
    return onnx.serialization.registry.get(form).serialize_proto(onnx.load_from_string(control_bytes())).decode()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]
)
def test_text_loads_however_it_was_saved(tmp_path, form, encoding, newline):
    content = f"\n\t{as_text(form)}\n\n".replace("\n", newline).encode(encoding)
    wanted = run(ferrule.load(control_bytes()), CONTROL_FEEDS)
    for name in f"MODEL{FORMS[form].upper()}", "model.onnx":
        (tmp_path / name).write_bytes(content)
        assert_identical(run(ferrule.load(tmp_path / name), CONTROL_FEEDS), wanted)
    assert_identical(run(ferrule.load(content), CONTROL_FEEDS), wanted)


@pytest.mark.parametrize("form", FORMS)
def test_text_that_is_cut_short(form):
    with pytest.raises(ModelError, match="not an ONNX model in"):
        ferrule.load(as_text(form)[:-200].encode())


def test_text_that_is_no_model():
    for text in b"{}", b'{"architectures": ["Bert"]}', b"<!DOCTYPE html><html>", b'{"a": "\xe9"}':
        with pytest.raises(ModelError, match="not an ONNX model"):
            ferrule.load(text)
    with pytest.raises(LimitError, match="deep"):
        ferrule.load(b"g (" + b"seq(" * 100_000 + b") => () {}")


@pytest.mark.parametrize("suffix", [".FERRULE", ".Onnx", ".json", ".textproto", ".onnxtxt", ".fb"])
def test_every_format_is_told_by_its_content(tmp_path, suffix):
    graph, feeds = ferrule.load(dense_bytes(5)), {"x": floats(2, 5)}
    ferrule.save(graph, path := tmp_path / f"model{suffix}")
    for source in path.read_bytes(), path.rename(tmp_path / "model.bin"):
        assert_identical(run(ferrule.load(source), feeds), run(graph, feeds))


def test_safetensors_agrees_with_its_own_library(tmp_path):
    dtypes = [bool, np.int8, np.float16, ml_dtypes.bfloat16, np.uint32, np.float32, np.int64, np.float64]
    arrays = {np.dtype(dtype).name: np.arange(15).reshape(3, 5).astype(dtype) for dtype in dtypes}
    arrays |= {"scalar é": np.array(2.5), "empty": np.zeros((0, 2), np.float32)}
    write_safetensors(tmp_path / "ours", arrays | {"int64": np.asfortranarray(arrays["int64"])}, {"step": "3"})
    peer.save_file(arrays, tmp_path / "theirs", {"step": "3"})
    read, metadata = read_safetensors(tmp_path / "theirs")
    assert metadata == read_safetensors(tmp_path / "ours")[1] == {"step": "3"}
    for found in read, peer.load_file(tmp_path / "ours"):
        assert_identical({name: found[name] for name in arrays}, arrays)
    with pytest.raises(UnsupportedError, match="words"):
        write_safetensors(tmp_path / "ours", {"words": np.array(["a"], object)})
    with pytest.raises(ModelError, match="weights and no graph"):
        ferrule.load(tmp_path / "ours")


@pytest.mark.parametrize(
    ("code", "content", "values"),
    [("F4", b"\x21\xf7", [0.5, 1, 6, -6]), ("F6_E2M3", b"\x08\xf4\x85", [1, 2, 7.5, -0.125])],
)
def test_safetensors_of_under_eight_bits(tmp_path, code, content, values):
    header = json.dumps({"w": {"dtype": code, "shape": [2, 2], "data_offsets": [0, len(content)]}}).encode()
    (tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + content)
    arrays = read_safetensors(tmp_path / "a")[0]
    assert arrays["w"].astype(float).ravel().tolist() == values
    write_safetensors(tmp_path / "b", arrays)
    assert deserialize((tmp_path / "b").read_bytes()) == deserialize((tmp_path / "a").read_bytes())
    with pytest.raises(UnsupportedError, match="whole bytes"):
        write_safetensors(tmp_path / "b", {"w": arrays["w"][0, :1]})


def test_weights_that_do_not_fit_are_all_listed(tmp_path):
    write_safetensors(tmp_path / "a", {"w": floats(3, 2), "other": floats(1)})
    with pytest.raises(ModelError, match=r"(?s)w: float32\[3, 2\] in the file.*other: the model has no"):
        load_weights(ferrule.load(dense_bytes(3)), tmp_path / "a")


def test_convert(tmp_path):
    old, new, weights, result = (tmp_path / name for name in ("old.onnx", "new.onnx", "w.safetensors", "a.ferrule"))
    old.write_bytes(dense_bytes(4))
    new.write_bytes(dense_bytes(4, seed=1))
    python("-m", "ferrule", "convert", new, weights)
    python("-m", "ferrule", "convert", old, result, "--weights", weights)
    feeds = {"x": floats(2, 4)}
    assert_identical(run(ferrule.load(result), feeds), run(ferrule.load(new), feeds))
    assert "names no format" in python("-m", "ferrule", "convert", old, tmp_path / "a.pt", status=2)[1]
