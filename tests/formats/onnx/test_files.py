"""Reading files, whole and damaged."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.models import COUNTER, floats, model
from support.onnx_ops.agreement import run
from support.processes import python

import ferrule
from ferrule.errors import FeedError, FerruleError, LimitError, MissingFileError, ModelError, UnsupportedError
from ferrule.formats.onnx import load_onnx
from ferrule.formats.onnx.element_types import DTYPES
from ferrule.formats.onnx.external import external_files

X, W = floats(2, 3), floats(3, 30_000, seed=1)
PRODUCT = "g (float[n, 3] x) => (float[n, m] y) { y = MatMul(x, w) }"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def holding(tensor=None, sparse=None):
    output = helper.make_empty_tensor_value_info("w")
    graph = helper.make_graph([], "g", [], [output], filter(None, [tensor]), sparse_initializer=filter(None, [sparse]))
    return helper.make_model(graph)


def external(**keys):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=X.shape, data_location=TensorProto.EXTERNAL)
    for key, value in keys.items():
        tensor.external_data.add(key=key, value=str(value))
    return holding(tensor).SerializeToString()


def test_every_kind_of_source(tmp_path):
    proto, path = model(PRODUCT, w=W), tmp_path / "model.onnx"
    data = proto.SerializeToString()
    path.write_bytes(data)
    buffer = bytearray(data)
    graphs = [load_onnx(source) for source in (proto, data, buffer, memoryview(data), path, str(path))]
    path.write_bytes(bytes(len(data)))  # The graphs own their weights.
    buffer[:] = bytes(len(data))
    for graph in graphs:
        np.testing.assert_allclose(ferrule.compile(graph, "reference").run({"x": X})["y"], X @ W, atol=1e-5)


def test_external_files_are_found_wherever_a_tensor_may_be(tmp_path):
    names = []

    def tensor():
        names.append(f"{len(names)}.bin")
        return onnx.load_from_string(external(location=names[-1])).graph.initializer[0]

    def sparse():
        return helper.make_sparse_tensor(tensor(), tensor(), [9])

    def graph(*nodes):
        weights = [numpy_helper.from_array(W, "location"), tensor()]
        return helper.make_graph(nodes, "g", [], [], weights, sparse_initializer=[sparse()])

    def node():
        return helper.make_node(
            "Op", [], [], a=tensor(), b=[tensor()], c=graph(), d=[graph()], e=sparse(), f=[sparse()]
        )

    function = helper.make_function("own", "f", [], [], [node()], [], None, [helper.make_attribute("a", tensor())])
    proto = helper.make_model(graph(node()), functions=[function])
    proto.training_info.add(initialization=graph(), algorithm=graph())
    proto.graph.initializer.add(name="inline").external_data.add(key="location", value="unused.bin")
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    assert external_files(path) == set(names)
    path.write_bytes(proto.SerializeToString()[:-5])
    assert external_files(path) == external_files(tmp_path / "absent.onnx") == set()


def test_loading_does_not_import_onnx(tmp_path):
    onnx.save(model(PRODUCT, w=W), tmp_path / "model.onnx")
    script = "import sys, ferrule; ferrule.load(sys.argv[1]); print('onnx' in sys.modules)"
    assert python("-c", script, tmp_path / "model.onnx")[0].strip() == "False"


@pytest.mark.parametrize("number", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (7,), (3, 3)])
def test_element_types_raw_and_listed(number, shape):
    dtype = DTYPES[number]
    draws = np.random.default_rng(number).integers(-100 if dtype.name.startswith(("int", "fl")) else 0, 100, shape)
    if number == TensorProto.STRING:
        array = np.array([f"é{n}" for n in draws.flat], object).reshape(shape)
    else:
        array = np.asarray(draws.astype(np.float32 if "float" in dtype.name else np.int64).astype(dtype))
    for tensor in (numpy_helper.from_array(array, "w"), helper.make_tensor("w", number, shape, array.ravel())):
        (got,), expected = run(holding(tensor)), numpy_helper.to_array(tensor)
        assert (got.dtype, got.shape) == (dtype, shape)
        assert repr(got.tolist()) == repr(expected.tolist())


def test_long_lists_of_wide_numbers():
    values = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 20_000) >> np.arange(20_000) % 64
    np.testing.assert_array_equal(run(holding(helper.make_tensor("w", TensorProto.INT64, [20_000], values)))[0], values)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    def sparse(indices):
        parts = numpy_helper.from_array(np.float32([7, 9]), "w"), numpy_helper.from_array(np.int64(indices))
        return holding(sparse=helper.make_sparse_tensor(*parts, [2, 3]))

    assert run(sparse(indices))[0].tolist() == [[0, 7, 0], [0, 0, 9]]
    with pytest.raises(ModelError, match="indices do not fit"):
        load_onnx(sparse(np.add(indices, 1)))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (LFS, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b"\x08\x0a", "no graph"),
        (model(PRODUCT, w=W).SerializeToString()[:-1000], "truncated"),
    ],
    ids=["empty", "pointer", "page", "archive", "no graph", "truncated"],
)
def test_files_that_are_no_models(tmp_path, content, words):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=rf"model\.onnx.*{words}"):
        load_onnx(tmp_path / "model.onnx")


def test_sources_that_are_no_files(tmp_path):
    with pytest.raises(MissingFileError, match="absent"):
        load_onnx(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="not a file"):
        load_onnx(tmp_path)
    with pytest.raises(ModelError, match="not int"):
        load_onnx(3)


@pytest.mark.parametrize(
    ("dims", "error", "words"),
    [([2, 4], ModelError, "needs 32 bytes"), ([-2, -3], ModelError, "negative"), ([2**40] * 2, LimitError, "limit")],
)
def test_weights_that_disagree_with_their_shape(dims, error, words):
    with pytest.raises(error, match=f'"w".*{words}'):
        load_onnx(holding(TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, raw_data=X.tobytes())))


def test_external_data_beyond_four_gigabytes(tmp_path):
    (tmp_path / "parts").mkdir()
    with (tmp_path / "parts" / "data").open("wb") as file:
        file.seek(2**32 + 1)
        file.write(X.tobytes())
    data = external(location="parts/data", offset=2**32 + 1)
    (tmp_path / "model.onnx").write_bytes(data)
    np.testing.assert_array_equal(run(tmp_path / "model.onnx")[0], X)
    np.testing.assert_array_equal(load_onnx(data, data_folder=tmp_path).outputs["w"].op.value, X)
    with pytest.raises(ModelError, match="by its path"):
        load_onnx(data)


def test_external_data_in_a_model_hub_cache(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for blob, name, content in [("1a", "model.onnx", external(location="data")), ("2b", "data", X.tobytes())]:
        (tmp_path / "blobs" / blob).write_bytes(content)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    np.testing.assert_array_equal(run(tmp_path / "snapshot" / "model.onnx")[0], X)


def hub_snapshot(cache, shared):
    """As the hub's client lays a model out. The blobs of `shared` files link on, into the whole cache's store."""
    repository = cache / "models--owner--name"
    for folder in (snapshot := repository / "snapshots/0123/onnx", repository / "blobs"):
        folder.mkdir(parents=True)
    for blob, name, content in [("1a", "model.onnx", external(location="data")), ("2b", "data", X.tobytes())]:
        if name in shared:
            (cache / "blobs" / blob).mkdir(parents=True)
            (cache / "blobs/.huggingface-shared-blobs").write_text("1\n")
            (repository / "blobs" / blob).symlink_to(f"../../blobs/{blob}/{blob}")
        (repository / "blobs" / blob).write_bytes(content)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot


@pytest.mark.parametrize("shared", [(), ["data"], ["model.onnx"], ["model.onnx", "data"]], ids=str)
def test_external_data_in_blobs_that_a_hub_cache_shares(tmp_path, shared):
    snapshot = hub_snapshot(tmp_path / "hub", shared)
    (tmp_path / "current").symlink_to(snapshot)
    for name in ("model.onnx", "data"):
        (tmp_path / name).symlink_to(snapshot / name)
    for folder in (snapshot, tmp_path / "current", tmp_path):
        np.testing.assert_array_equal(run(folder / "model.onnx")[0], X)
    np.testing.assert_array_equal(load_onnx(external(location="data"), data_folder=snapshot).outputs["w"].op.value, X)


@pytest.mark.parametrize("fault", ["climbs", "links elsewhere", "store is unmarked", "store is a link"])
def test_a_hub_cache_opens_only_its_blobs(tmp_path, fault):
    snapshot = hub_snapshot(tmp_path, ["data"])
    if fault == "climbs":
        (snapshot / "model.onnx").write_bytes(external(location="../../../blobs/2b"))
    elif fault == "links elsewhere":
        (tmp_path / "blobs/2b/2b").rename(tmp_path / "other")
        (tmp_path / "blobs/2b/2b").symlink_to(tmp_path / "other")
    elif fault == "store is unmarked":
        (tmp_path / "blobs/.huggingface-shared-blobs").unlink()
    else:
        (tmp_path / "blobs").rename(tmp_path / "other")
        (tmp_path / "blobs").symlink_to(tmp_path / "other")
    with pytest.raises(ModelError, match="outside"):
        load_onnx(snapshot / "model.onnx")


def test_bad_external_data(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path, content in [(tmp_path / "other", X.tobytes()), (folder / "data", X.tobytes()), (folder / "pointer", LFS)]:
        path.write_bytes(content)
    (folder / "link").symlink_to(tmp_path / "other")
    (folder / "up").symlink_to(tmp_path)
    for keys, words in [
        *(({"location": place}, "outside") for place in ("../other", tmp_path / "other", "link", "up/other")),
        ({"location": "absent"}, "missing"),
        ({"location": "."}, "missing"),
        ({"location": "pointer"}, "Git LFS"),
        ({"location": "data", "offset": 1}, "too short"),
        *(
            ({"location": "data", **wrong}, "does not fit")
            for wrong in ({"length": 8}, {"offset": -1}, {"offset": "x"})
        ),
    ]:
        (folder / "model.onnx").write_bytes(external(**keys))
        with pytest.raises(ModelError, match=f'"w".*{words}'):
            load_onnx(folder / "model.onnx")


def test_unsorted_nodes_are_accepted():
    assert run(model("g (float x) => (float z) { z = Add(y, y) y = Neg(x) }"), x=np.float32(2)) == [-4]


@pytest.mark.parametrize(
    ("nodes", "error", "words"),
    [
        ("y = Neg(b) a = Neg(b) b = Add(a, x)", ModelError, "cycle: Add node 2"),
        ("y = Add(x, nothing)", ModelError, 'Add node 0 reads the undefined value "nothing"'),
        ("z = Neg(x)", ModelError, 'undefined value "y"'),
        ("y = Neg(x) y = Abs(x)", ModelError, "already defined"),
        ("y = Neg(x, x)", ModelError, "Neg node 0.*at most 1"),
        ("y, z = Neg(x)", ModelError, "has 2 outputs"),
        ("y = Cast(x)", ModelError, "lacks the attribute 'to'"),
        ("y = Softmax <axis = 0.5> (x)", ModelError, "'axis' must be int"),
        ("y = Neg <speed = 3> (x)", UnsupportedError, "no attribute 'speed'"),
        ("s = Constant <value_ints = [7]> () y = Reshape(x, s)", ValueError, "Reshape node 1"),
        ("s = Constant <value_ints = [1000000, 1000000, 1000000]> () y = ConstantOfShape(s)", LimitError, "limit"),
    ],
)
def test_faulty_graphs(nodes, error, words):
    with pytest.raises(error, match=words):
        load_onnx(model(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_unsupported_ops_are_listed_at_once():
    text = """g (float x, bool c) => (float y) {
        a = First(x)
        b = local.F(a)
        y = If <then_branch = t () => (float r) { r = other.Second(b) },
                else_branch = e () => (float r) { r = First(b) }> (c)
    }
    <domain: "local", opset_import: ["" : 18]> F (p) => (q) { q = Third(p) }"""
    with pytest.raises(UnsupportedError, match=r"(?s)First .* and 1 more.*Second \(other.*Third"):
        load_onnx(model(text))


def test_opsets_that_are_too_new_or_absent():
    proto = model(PRODUCT, w=W)
    proto.opset_import[0].version = 1000
    with pytest.raises(UnsupportedError, match="opset 1000"):
        load_onnx(proto)
    del proto.opset_import[0]
    with pytest.raises(ModelError, match="names no opset"):
        load_onnx(proto)


def calls(*bodies):
    functions = [f'<domain: "local", opset_import: ["" : 18]> F{n} (p) => (q) {{ {b} }}' for n, b in enumerate(bodies)]
    return model("g (float x) => (float y) { y = local.F0(x) }" + "\n".join(functions))


def test_absurd_functions():
    with pytest.raises(ModelError, match="recursive"):
        load_onnx(calls("q = local.F1(p)", "q = local.F0(p)"))
    with pytest.raises(LimitError, match="nested"):
        load_onnx(calls(*(f"q = local.F{n + 1}(p)" for n in range(2000)), "q = Neg(p)"))
    with pytest.raises(LimitError, match="expand to"):
        load_onnx(calls(*(f"r = local.F{n + 1}(p) q = local.F{n + 1}(r)" for n in range(30)), "q = Neg(p)"))


def test_absurd_nesting():
    def field(number, content):
        length = [len(content) >> shift & 127 | 128 for shift in (0, 7, 14)]
        return bytes([number << 3 | 2, *length, 0]) + content

    graph = b""
    for _ in range(3000):
        graph = field(1, field(5, field(6, graph)))
    with pytest.raises(LimitError, match="nested"):
        load_onnx(b"\x08\x0a" + field(7, graph))


@pytest.mark.parametrize("seed", range(4))
def test_damaged_files_load_or_are_refused(seed):
    network = """g (float[1, 2, h, 5] x) => (float[a, b] y) <int64[2] s = {0, -1}> {
        c = Conv <pads = [1, 1, 1, 1], strides = [1, 2]> (x, w)
        p = MaxPool <kernel_shape = [2, 2]> (c)
        r = Reshape(p, s)
        y = Softmax <axis = 1> (r)
    }"""
    proto, feeds = [
        (model(network, w=floats(2, 2, 3, 3)), {"x": floats(1, 2, 4, 5)}),
        (model(COUNTER), {"trips": np.array(3), "x": floats(2)}),
    ][seed % 2]
    whole, random, verdicts = proto.SerializeToString(), np.random.default_rng(seed), set()
    for _ in range(400):
        data = bytearray(whole)
        for place in random.integers(len(data), size=random.integers(1, 4)):
            data[place] = random.choice([random.integers(256), data[place] ^ 1 << random.integers(8), 0])
        try:
            run(data[: random.integers(len(data))] if random.random() < 0.1 else data, **feeds)
            verdicts.add("ran")
        except FerruleError:
            verdicts.add("refused")
    assert verdicts == {"ran", "refused"}


def test_declared_shapes_are_hints():
    proto = model("g (float[n, 2] a, float[n, 2] b, float[] c) => (float[9] y) { y = Concat <axis = 0> (a, b, c) }")
    proto.graph.input[1].type.tensor_type.shape.dim[1].dim_value = -1
    assert run(proto, a=floats(1, 2), b=floats(3, 2), c=floats(2, 2))[0].shape == (6, 2)
    with pytest.raises(FeedError, match="'a'"):
        run(proto, a=floats(1, 3), b=floats(3, 3), c=floats(2, 3))


def test_initializers_that_are_inputs():
    proto = model("g (float[2, 3] x, float[2, 3] w) => (float[2, 3] y) { y = Add(x, w) }", w=X)
    np.testing.assert_array_equal([run(proto, x=X)[0], run(proto, x=X, w=-X)[0]], [2 * X, 0 * X])
    proto.ir_version = 3
    assert list(load_onnx(proto).inputs) == ["x"]


def test_metadata_is_that_of_onnx_runtime():
    header = ', producer_name: "p", domain: "d", doc_string: "about", model_version: 3, metadata_props: ["k": "v"]'
    text = "g (float[n, ?, 3] x, seq(int64[]) s) => (float[n, ?, 3] y, int64 z) { y = Neg(x) z = SequenceLength(s) }"
    data = model(text, header).SerializeToString()
    about, oracle = load_onnx(data).metadata["onnx"], onnxruntime.InferenceSession(data)
    for key, arguments in [("inputs", oracle.get_inputs()), ("outputs", oracle.get_outputs())]:
        assert about[key] == [(argument.name, argument.type, argument.shape) for argument in arguments]
    for key in [
        "producer_name",
        "graph_name",
        "graph_description",
        "domain",
        "description",
        "version",
        "custom_metadata_map",
    ]:
        assert about[key] == getattr(oracle.get_modelmeta(), key)


def test_deferred_nodes_keep_their_names_and_pickle():
    graph = load_onnx(model("g (float[2, 3] x, int64[2] s) => (float[a, b] y) { r = Reshape(x, s) y = Neg(r) }"))
    assert graph.shape_relevant_inputs() == ["s"]
    program = ferrule.compile(pickle.loads(pickle.dumps(graph)), "reference", outputs=["r"])
    np.testing.assert_array_equal(program.run({"x": X, "s": np.array([3, 2])})["r"], X.reshape(3, 2))
