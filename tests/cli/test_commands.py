"""The `ferrule` command, as a user meets it."""

import json
import re
import shutil
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
from support.models import floats, model, model_bytes
from support.processes import python

import ferrule
from ferrule.cli import main

WEIGHTS = floats(4, 3)
DENSE = model_bytes("g (float[batch,4] x) => (float[batch,3] y) { p = MatMul(x, w) y = Relu(p) }", w=WEIGHTS)
TEXT = model_bytes(
    """g (int64[batch,tokens] input_ids, int64[batch,tokens] attention_mask, int64[batch,tokens] position_ids)
      => (float[batch,tokens,2] words, int64[batch,tokens] ids, int64[batch,tokens] mask, int64[batch,tokens] positions)
    { words = Gather(table, input_ids) ids = Identity(input_ids)
      mask = Identity(attention_mask) positions = Identity(position_ids) }""",
    table=floats(50, 2),
)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of models, and returns stdout, or stderr if it is expected to fail."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dense.onnx").write_bytes(DENSE)
    (tmp_path / "text.onnx").write_bytes(TEXT)

    def run(line, *words, status=0):
        monkeypatch.setattr(sys, "argv", ["ferrule", *line.split(), *words])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed.err if status == 2 else printed.out

    return run


def passthrough(signature):
    """Writes a model that returns its input `x`."""
    onnx.save(model(f"g ({signature} x) => ({signature} y) {{ y = Identity(x) }}"), "same.onnx")


def test_as_a_process():
    assert python("-m", "ferrule", "--version") == (f"ferrule {ferrule.__version__}\n", "")
    output, errors = python("-m", "ferrule", "run", "/no/such/model.onnx", status=2)
    assert not output and errors.startswith("error: ") and "model.onnx" in errors and "Traceback" not in errors


@pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "all.npz", "x=all.npz", "x=[[1,2,3,4.5]]"])
def test_inputs_are_read_and_outputs_saved(command, given):
    x = np.array([[1, 2, 3, 4.5]], np.float32)
    np.save("x.npy", x)
    np.savez("all.npz", x=x)
    printed = command(f"run dense.onnx -i {given} -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), np.maximum(x @ WEIGHTS, 0), rtol=1e-5)
    assert "y  float32[1, 3]" in printed and re.search("host ops +none", printed) and "made up" not in printed


@pytest.mark.parametrize(
    ("option", "shape"),
    [
        ("", (1, 128)),
        ("--shape 2x9", (2, 9)),
        ("--shape 2,9", (2, 9)),
        ("--shape tokens=9", (1, 9)),
        ("--shape input_ids=3x5", (3, 5)),
        ("-i input_ids=[[7,8,9]]", (1, 3)),
    ],
)
def test_made_up_inputs_suit_a_text_model(command, option, shape):
    command(f"run text.onnx {option} -o out.npz")
    saved = np.load("out.npz")
    assert saved["ids"].shape == shape and 1 < saved["ids"].max() < 50
    assert np.array_equal(saved["mask"], np.ones(shape))
    assert np.array_equal(saved["positions"], np.tile(np.arange(shape[1]), (shape[0], 1)))


@pytest.mark.parametrize(
    "spelt",
    [
        *("2X8", "2\N{MULTIPLICATION SIGN}8", "2 x 8", "2*8", "2, 8", "2 8", "[2,8]", "[2, 8]", "(2,8)", " (2, 8,) "),
        *("int64[2, 8]", "torch.Size([2, 8])", "input_ids = [2, 8]"),
    ],
)
def test_shapes_as_people_type_them(command, spelt):
    assert "ids  int64[2, 8]" in command("run text.onnx --device reference --shape", spelt)


@pytest.mark.parametrize("spelt", ["", "[2,8", "(2,8]", "2,,8", "2x", "[-1, 8]", "2.5x8"])
def test_what_is_no_shape_is_refused(command, spelt):
    assert "not a shape" in command("run text.onnx --shape", spelt, status=2)


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("-i set/input_0.pb -i set/input_1.pb", ["", ""]),
        ("-i set/input_1.pb -i set/input_0.pb", ["old_a", "old_b"]),
        ("-i set", ["", ""]),
        ("-i set", ["b", "a"]),
        ("-i b=set/input_0.pb -i a=set/input_1.pb", ["b", "a"]),
    ],
)
def test_onnx_test_data_is_read(command, tmp_path, given, names):
    onnx.save(model("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"), "difference.onnx")
    (tmp_path / "set").mkdir()
    values = {"a": floats(2), "b": floats(2, seed=1)}
    for number, (name, positional) in enumerate(zip(names, values, strict=True)):
        onnx.save_tensor(onnx.numpy_helper.from_array(values[name[-1:] or positional], name), f"set/input_{number}.pb")
    command(f"run difference.onnx {given} -o y.npy --device reference")
    assert np.array_equal(np.load("y.npy"), values["a"] - values["b"])


@pytest.mark.parametrize(
    ("signature", "shown"),
    [
        ("float[?,3,?,?]", "float32[1, 3, 224, 224]"),
        ("uint8[batch_size,num_channels,height,width]", "uint8[1, 3, 224, 224]"),
        ("float16[batch,2,past,8]", "float16[1, 2, 0, 8]"),
        ("bool[n]", "bool[128]"),
        ("bfloat16[2,?]", "bfloat16[2, 128]"),
        ("string[2]", "object[2]"),
        ("int32", "int32[]"),
    ],
)
def test_default_sizes_and_a_round_trip_through_files(command, signature, shown):
    passthrough(signature)
    assert f"y  {shown}" in command("run same.onnx -o first.npy --device reference")
    command("run same.onnx -i first.npy -o second.npy --device reference")
    assert np.array_equal(np.load("first.npy"), np.load("second.npy"))


def test_a_made_up_length_covers_the_whole_sequence(command):
    onnx.save(model("g (float[1,n] x, int64[1] lengths) => (int64[1] y) { y = Identity(lengths) }"), "speech.onnx")
    assert "y  int64[1]  [40]" in command("run speech.onnx --shape n=40")


def test_the_seed_decides_the_inputs(command):
    first, again, other = (command(f"run text.onnx --device reference --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other


def test_names_are_plain_text_and_any_name_is_saved(command):
    proto = model("g (float[2] x) => (float[2] a, float[2] file) { a = Neg(x) file = Abs(x) }")
    proto.graph.node[0].output[0] = proto.graph.output[0].name = name = "[/bold]a[red]:smile:\x1b[2J"
    onnx.save(proto, "odd.onnx")
    assert "[/bold]a[red]:smile:\\x1b[2J" in command("run odd.onnx -o out.npz")
    assert list(np.load("out.npz")) == [name, "file"]


def test_host_ops_and_sequences_are_shown(command):
    text = "g (float[4] x) => (seq(float[?]) parts) { u = Unique(x) parts = SequenceConstruct(u, x) }"
    onnx.save(model(text), "host.onnx")
    printed = command("run host.onnx -i x=[2,1,2,1] -o out.npz")
    assert re.search("host ops +SequenceConstruct", printed) and "parts/0  float32[2]  [1, 2]" in printed
    assert np.load("out.npz")["parts/1"].tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run junk.npy", "not an ONNX model"),
        ("run unknown.onnx", "(?s)Imagined.*Invented"),
        ("run hf:owner/repository", "hf:OWNER/REPO/FILE"),
        ("run dense.onnx -i absent.npy", "cannot read absent.npy"),
        ("run dense.onnx -i junk.npy", "not a whole .npy"),
        ("run dense.onnx -i junk.pb", "not a whole ONNX tensor"),
        ("run dense.onnx -i empty.pb", "not a whole ONNX tensor"),
        ("run dense.onnx -i absent.pb", "cannot read absent.pb"),
        ("run dense.onnx -i input_1.pb", "numbered beyond"),
        ("run dense.onnx -i unfilled", "no input_0.pb"),
        ("run dense.onnx -i pickled.npy", "no objects"),
        ("run dense.onnx -i pickled.npz", "no objects"),
        ("run dense.onnx -i wide.npy", "must be float32"),
        ("run dense.onnx -i z=wide.npy", "no input named 'z'"),
        ("run dense.onnx -i x=[[1,2,3,4]] -i x=wide.npy", "twice"),
        ("run dense.onnx -i x=[[1,2,3,4]] -i wide.npy", "NAME=wide.npy"),
        ("run dense.onnx -i x=[1,", "JSON"),
        ("run dense.onnx -i x=[1,2]", "rank 1"),
        ("run dense.onnx --shape 1xa", "not a shape"),
        ("run dense.onnx --shape 1x5", r"fits no input.*float32\[batch, 4\]"),
        ("run dense.onnx --shape 99999999999999x4", "limit"),
        ("run dense.onnx --device abacus", "no device 'abacus'"),
        ("run dense.onnx -o out.txt", r"\.npz"),
        ("run dense.onnx -o absent/out.npz", "folder"),
        ("run text.onnx -o kept.npy", "one array"),
        ("run text.onnx -i input_ids=[[50]]", "(?s)index 50.*made up"),
        ("bench absent.onnx", "absent.onnx"),
        ("check dense.onnx --threads 0", "threads"),
    ],
)
def test_mistakes_get_a_message_and_a_status(command, tmp_path, line, words):
    (tmp_path / "junk.npy").write_text("neither an array nor a model")
    (tmp_path / "junk.pb").write_bytes(DENSE)
    (tmp_path / "empty.pb").touch()
    (tmp_path / "unfilled").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(floats(1, 4)), "input_1.pb")
    (tmp_path / "kept.npy").write_text("earlier results")
    onnx.save(model("g (float x) => (float y) { a = Imagined(x) y = Invented(a) }"), "unknown.onnx")
    np.save("pickled.npy", np.array([{}]))
    np.savez("pickled.npz", x=np.array([{}]))
    np.save("wide.npy", np.ones((1, 4)))
    assert re.search(words, command(line, status=2))
    assert (tmp_path / "kept.npy").read_text() == "earlier results"


def test_bench_says_what_it_measured_and_where(command):
    printed = command("bench dense.onnx --seconds 0 --threads 1")
    for pattern in (r"first result +[\d.]+ m?s", r"median +[\d.]+ ms.* 5 runs", r"cpu, threads: 1, \w", r"llvmlite \d"):
        assert re.search(pattern, printed)


def test_bench_profiles_steps_and_saves_a_trace(command, tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.tooling.profile.STREAM_BYTES", 1 << 20)
    printed = command("bench dense.onnx --seconds 0 --shape 50x4 --profile --trace steps.json")
    assert re.search(r"(?s)GFLOP/s +GB/s.*Gemm 50x3 +MatMul, Relu.*this machine's peaks", printed)
    (event,) = json.loads((tmp_path / "steps.json").read_text())["traceEvents"]
    assert (event["ph"], event["args"]["operations"], len(event["args"]["nodes"])) == ("X", 2 * 50 * 4 * 3, 2)
    assert "only generated code" in command("bench dense.onnx --seconds 0 --profile --device reference", status=2)


def test_half_precision_shows_its_error(command, monkeypatch):
    monkeypatch.setenv("FERRULE_TARGET", "avx512-shaped")
    onnx.save(model("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=floats(64, 64)), "wide.onnx")
    assert re.search(r"half, error \d.\de-0[34]", command("run wide.onnx --precision half"))
    monkeypatch.setenv("FERRULE_TARGET", "generic")
    with pytest.warns(UserWarning, match="changes nothing"):
        assert "the same as in full precision" in command("run wide.onnx --precision half")


def test_check_passes_a_sound_device(command):
    assert "every output matches" in command("check dense.onnx")


def test_check_fails_on_a_difference_and_names_the_node(command):
    onnx.save(model("g (float[64] x) => (float[64] y) { r = RandomUniformLike(x) y = Add(r, x) }"), "noisy.onnx")
    assert re.search("(?s)y  DIFFERS.*first at RandomUniformLike.*is random", command("check noisy.onnx", status=1))


def test_hub_models_bring_their_external_data(command, tmp_path, monkeypatch):
    (remote := tmp_path / "remote" / "onnx").mkdir(parents=True)
    onnx.save(
        onnx.load("dense.onnx"), remote / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    (blobs := tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot" / "onnx").mkdir(parents=True)

    def download(repository, file):
        """As the hub's client lays files out: links into a folder of blobs."""
        assert repository == "owner/name"
        blob = shutil.copy(remote.parent / file, blobs / file.encode().hex())
        (link := tmp_path / "snapshot" / file).symlink_to(blob)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    command("run hf:owner/name/onnx/m.onnx -i x=[[1,0,0,0]] -o y.npy")
    assert np.array_equal(np.load("y.npy"), np.maximum(WEIGHTS[:1], 0))
    assert "cannot fetch other.onnx" in command("run hf:owner/name/other.onnx", status=2)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "`hub` extra" in command("run hf:owner/name/onnx/m.onnx", status=2)
