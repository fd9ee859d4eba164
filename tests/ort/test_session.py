"""`ferrule.ort` beside the real ONNX Runtime: the same calls must give the same answers and the same exceptions."""

import pickle
import queue
import threading

import numpy as np
import onnxruntime
import pytest
from support.models import COUNTER, floats, model_bytes
from support.paths import SHARED
from support.processes import python

import ferrule
from ferrule import errors, ort

LOOKUP = model_bytes("g (float[N,2] x, int64[?] i) => (float[?,2] y, float[N,2] z) { y = Gather(x, i) z = Neg(x) }")
X, ROWS = floats(3, 2), np.array([2, 0])
FEEDS = {"x": X, "i": ROWS}

SCALED = model_bytes("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }")
STRINGS = model_bytes("g (string[N] x) => (string[N] y) { y = Identity(x) }")
SEQUENCE = model_bytes("g (seq(float[N]) x, float[N] z) => (seq(float[N]) y) { y = SequenceInsert(x, z) }")
OPTIONAL = model_bytes("g (optional(float[N]) x) => (bool y) { y = OptionalHasElement(x) }")
MAPS = model_bytes(
    "g (float[N,2] x) => (seq(map(int64, float[])) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (x) }"
)
RESHAPE = model_bytes("g (int32[N] x, int64[1] s) => (int32[?] y, int32[N] z) { y = Reshape(x, s) z = Div(x, x) }")
DESCRIBED = model_bytes(
    "named (float16[1,?,width] x, bool flag) => (float16[1,?,width] y, bool z) { y = Identity(x) z = Not(flag) }",
    ', producer_name: "p", domain: "d", model_version: 3, doc_string: "about", metadata_props: ["key": "value"]',
)


def sessions(source):
    return ort.InferenceSession(source), onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return [plain(item) for item in value] if isinstance(value, list) else value


def described(arguments):
    return [(value.name, value.type, value.shape) for value in arguments]


@pytest.mark.parametrize(
    ("source", "names", "feeds"),
    [
        pytest.param(LOOKUP, None, FEEDS, id="all outputs"),
        pytest.param(LOOKUP, [], FEEDS, id="no names"),
        pytest.param(LOOKUP, ["z", "y", "z"], FEEDS, id="chosen outputs"),
        pytest.param(LOOKUP, None, {"x": [[1, 2], [3.5, 4]], "i": [1]}, id="lists"),
        pytest.param(LOOKUP, None, {"x": [np.ones(2)], "i": []}, id="a list of arrays and an empty one"),
        pytest.param(SCALED, None, {"x": X[0]}, id="stored input"),
        pytest.param(SCALED, None, {"x": X[0], "w": X[1]}, id="stored input fed"),
        pytest.param(SCALED, None, {"x": X[0], "w": None}, id="stored input fed None"),
        pytest.param(STRINGS, None, {"x": ["a", "é"]}, id="list of strings"),
        pytest.param(STRINGS, None, {"x": np.array(["a", "é"])}, id="unicode array"),
        pytest.param(STRINGS, None, {"x": np.array([b"a", b"bc"], "S4")}, id="bytes array"),
        pytest.param(SEQUENCE, None, {"x": [X[0], X[1, :1]], "z": X[2]}, id="sequence"),
        pytest.param(SEQUENCE, None, {"x": [], "z": X[2]}, id="empty sequence"),
        pytest.param(OPTIONAL, None, {}, id="optional left out"),
        pytest.param(OPTIONAL, None, {"x": None}, id="optional None"),
        pytest.param(OPTIONAL, None, {"x": X[0]}, id="optional given"),
        pytest.param(MAPS, None, {"x": X}, id="maps"),
    ],
)
def test_runs_agree(source, names, feeds):
    ours, theirs = (session.run(names, feeds) for session in sessions(source))
    assert plain(ours) == plain(theirs)


@pytest.mark.parametrize("source", [LOOKUP, SCALED, STRINGS, SEQUENCE, OPTIONAL, MAPS, DESCRIBED], ids=range(7))
def test_descriptions_agree(source):
    ours, theirs = sessions(source)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert described(getattr(ours, method)()) == described(getattr(theirs, method)())
    for field in (name for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()


@pytest.mark.parametrize("given", ["3,2", "n,2"])
@pytest.mark.parametrize("declared", ["a,b", "?,?", "", "3,b"])
def test_inferred_shapes_are_merged_into_declared_ones(given, declared):
    ours, theirs = sessions(model_bytes(f"g (float[{given}] x) => (float[{declared}] y) {{ y = Neg(x) }}"))
    assert described(ours.get_outputs()) == described(theirs.get_outputs())


def test_the_private_attributes_that_libraries_read(tmp_path):
    (path := tmp_path / "scaled.onnx").write_bytes(SCALED)
    for source in (path, SCALED):
        ours, theirs = sessions(source)
        for name in ("_model_path", "_providers", "_provider_options"):
            assert getattr(ours, name) == getattr(theirs, name)
        for name in ("_inputs_meta", "_outputs_meta", "_overridable_initializers"):
            assert described(getattr(ours, name)) == described(getattr(theirs, name))
    assert len({*ours.get_inputs(), *ours.get_inputs(), *ours.get_outputs()}) == 2


def test_a_seed_repeats_random_ops(monkeypatch):
    monkeypatch.setattr("ferrule.ops.random._unseeded", None)
    text = "g (float[8] x) => (float[8] y, float[8] z) { y = RandomNormalLike(x) z = RandomNormalLike(x) }"

    def draws(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(model_bytes(text))
        return [tuple(y) for _ in range(2) for y in session.run(None, {"x": floats(8)})]

    first = draws(1)
    assert draws(1) == first and len({*first, *draws(2)}) == 8


def test_a_model_is_a_path_or_bytes(tmp_path):
    (path := tmp_path / "lookup.onnx").write_bytes(LOOKUP)
    for source in (path, str(path), LOOKUP):
        assert np.array_equal(ort.InferenceSession(source).run(["y"], FEEDS)[0], X[ROWS])


def raises_alike(action, own, words):
    """Whatever class ONNX Runtime raises, its namesake catches ours, and so does ferrule's `own`."""
    with pytest.raises(Exception) as theirs:
        action(onnxruntime)
    with pytest.raises(own, match=words) as ours:
        action(ort)
    assert isinstance(ours.value, getattr(ort.capi.onnxruntime_pybind11_state, theirs.type.__name__, theirs.type))
    copy = pickle.loads(pickle.dumps(ours.value))
    assert (type(copy), str(copy)) == (ours.type, str(ours.value))


@pytest.mark.parametrize(
    ("source", "own", "words"),
    [
        ("/no/such/model.onnx", errors.MissingFileError, "model.onnx"),
        (b"", errors.ModelError, "empty"),
        (b"no model at all", errors.ModelError, "not an ONNX model"),
        (LOOKUP[:40], errors.ModelError, "truncated"),
        (model_bytes("g (float x) => (float y) { y = Imagined(x) }"), errors.UnsupportedError, "Imagined"),
        (model_bytes("g (float x) => (float y) { y = Neg(absent) }"), errors.FerruleError, "absent"),
        (model_bytes("g (float[2] x, float[3] z) => (float[?] y) { y = Add(x, z) }"), errors.ShapeError, "Add"),
    ],
    ids=["missing", "empty", "junk", "truncated", "unknown op", "undefined value", "shapes"],
)
def test_bad_models_raise_alike(source, own, words):
    raises_alike(lambda module: module.InferenceSession(source), own, words)


@pytest.mark.parametrize(
    ("source", "names", "feeds", "own", "words"),
    [
        pytest.param(LOOKUP, None, {"x": X}, errors.FeedError, "'i'", id="missing"),
        pytest.param(LOOKUP, None, FEEDS | {"k": X}, errors.FeedError, "'k'", id="unknown input"),
        pytest.param(LOOKUP, ["q"], FEEDS, errors.FeedError, "'q'", id="unknown output"),
        pytest.param(LOOKUP, None, FEEDS | {"x": np.float64(X)}, errors.FeedError, "float64", id="type"),
        pytest.param(LOOKUP, None, FEEDS | {"x": X[0]}, errors.FeedError, "rank", id="rank"),
        pytest.param(LOOKUP, None, FEEDS | {"x": floats(3, 5)}, errors.FeedError, "axis 1", id="size"),
        pytest.param(LOOKUP, None, FEEDS | {"i": ROWS + 7}, errors.IndexRangeError, "index [79]", id="index"),
        pytest.param(RESHAPE, None, {"x": [1, 2], "s": [3]}, errors.ShapeError, "Reshape", id="reshape"),
        pytest.param(RESHAPE, None, {"x": [1, 0], "s": [2]}, errors.DivisionError, "zero", id="division"),
    ],
)
def test_bad_runs_raise_alike(source, names, feeds, own, words):
    raises_alike(lambda module: module.InferenceSession(source).run(names, feeds), own, words)


def test_terminate_stops_a_run_before_it_starts():
    def action(module):
        options = module.RunOptions()
        options.terminate = True
        module.InferenceSession(LOOKUP).run(None, FEEDS, options)

    raises_alike(action, errors.RunError, "stop")


def test_terminate_stops_a_loop_from_another_thread():
    session, options = ort.InferenceSession(model_bytes(COUNTER)), ort.RunOptions()
    session.run(None, {"trips": np.array(3), "x": X[0]}, options)
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.RunError, match="stop"):
        session.run(None, {"trips": np.array(1 << 60), "x": X[0]}, options)
    options.terminate = False
    assert np.array_equal(session.run(None, {"trips": np.array(3), "x": X[0]}, options)[0], -X[0])


def test_run_async_reports_results_and_failures():
    session, replies = ort.InferenceSession(LOOKUP), queue.Queue()
    session.run_async(["y"], FEEDS, lambda *reply: replies.put(reply), "mine")
    assert plain(list(replies.get(timeout=120))) == [[plain(X[ROWS])], "mine", ""]
    session.run_async(["y"], FEEDS | {"i": np.array([9])}, lambda *reply: replies.put(reply), None)
    results, _, failure = replies.get(timeout=120)
    assert results == [] and "index 9" in failure


def test_a_provider_that_we_lack_is_named_in_a_warning():
    assert "TensorrtExecutionProvider" not in ort.get_all_providers()
    with pytest.warns(UserWarning, match="Tensorrt") as caught:
        session = ort.InferenceSession(LOOKUP, providers=[("TensorrtExecutionProvider", {}), "CPUExecutionProvider"])
    assert [warning.filename for warning in caught] == [__file__]
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CoreML"):
        session.set_providers(["CoreMLExecutionProvider"])


@pytest.mark.parametrize(
    ("providers", "options"), [([3], None), (["CPUExecutionProvider"], [{}, {}]), ("CPUExecutionProvider", None)]
)
def test_providers_that_make_no_sense_fall_back_to_the_cpu(providers, options):
    with pytest.warns(UserWarning, match="provider"):
        assert ort.InferenceSession(LOOKUP, None, providers, options).get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(ValueError, match="provider"):
        ort.InferenceSession(LOOKUP, None, providers, options, enable_fallback=0)
    assert ort.InferenceSession(LOOKUP, None, ["CPUExecutionProvider"], [], enable_fallback=0).get_providers()


@pytest.mark.parametrize(
    "name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder", "OrtAllocatorType", "OrtMemType"]
)
def test_enums_agree(name):
    ours, theirs = ({k: int(v) for k, v in getattr(module, name).__members__.items()} for module in (ort, onnxruntime))
    assert ours == theirs


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults_and_refuse_misspellings(name):
    ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
    for attribute in dir(theirs):
        if not attribute.startswith("_") and not callable(value := getattr(theirs, attribute)):
            assert getattr(ours, attribute) == getattr(value, "value", value), attribute
    with pytest.raises(AttributeError):
        ours.intra_op_threads = 1


def test_session_options():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="absent"):
        options.get_session_config_entry("absent")
    options.add_free_dimension_override_by_name("N", 3)
    session = ort.InferenceSession(LOOKUP, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[1].shape == [3, 2]
    assert session.get_session_options() is options


def test_the_shared_cases():
    script = SHARED / "cases" / "check.py"
    if not script.exists():
        pytest.skip("../shared is not beside the checkout")
    right, _, total, _ = python("-B", script, "ferrule.ort")[0].split()
    assert right == total


def test_a_model_that_is_not_from_onnx_is_refused(tmp_path):
    x = ferrule.parameter("x", np.float32, [2])
    ferrule.save(ferrule.Graph([x], {"y": -x}), tmp_path / "built.ferrule")
    with pytest.raises(ferrule.errors.UnsupportedError, match="did not come from ONNX"):
        ort.InferenceSession(tmp_path / "built.ferrule")


def test_what_a_session_reports_cannot_be_changed():
    reports = []
    for session in sessions(DESCRIBED):
        held, about = session.get_inputs()[0], session.get_modelmeta()
        held.shape[1] = session.get_outputs()[0].shape[2] = 5
        about.custom_metadata_map.clear()
        reports.append((described([held, *session.get_inputs(), *session.get_outputs()]), about.custom_metadata_map))
    assert reports[0] == reports[1]
