"""What both GPU devices must do with an artifact."""

import pickle

import numpy as np
from onnx import numpy_helper, parser
from support.models import floats

import ferrule
from ferrule.cache import finish_writing


def assert_compiled_once(device, folder, monkeypatch):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n, 2, h, w] x) => (float[n, ?, 4] y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, taps)
            rows = Reshape(c, shape)
            t = Transpose<perm = [0, 2, 1]>(rows)
            p = MatMul(t, weights)
            y = Softmax(p)
        }""")
    constants = {"taps": floats(3, 2, 3, 3), "weights": floats(3, 4), "shape": np.array([0, 3, -1])}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    reference = ferrule.compile(ferrule.load(path), "reference")

    def counts(program):
        for shape in [(2, 2, 3, 5), (1, 2, 1, 1), (3, 2, 9, 4)]:
            feeds = {"x": floats(*shape)}
            np.testing.assert_allclose(program.run(feeds)["y"], reference.run(feeds)["y"], atol=1e-5)
        finish_writing()
        return program.statistics["compilations"], program.statistics["cache_hits"]

    assert counts(ferrule.compile(ferrule.load(path), device)) == (1, 0)
    program = ferrule.compile(ferrule.load(path), device)
    assert counts(program) == (0, 1)
    for number in range(2):  # The second time from a program that was itself unpickled.
        content = pickle.dumps(program)
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(folder / f"empty{number}"))
        program = pickle.loads(content)
        assert counts(program) == (0, 0)
        assert not program.compiler.artifacts, "the weights are held in main memory too"
