"""Every Python sample in the manual runs, unless `<!-- fragment: REASON -->` stands on the line before it."""

import re

import pytest
from safetensors.numpy import save_file
from support.models import floats, model_bytes
from support.paths import ROOT
from support.processes import python

import ferrule

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(<!-- fragment: .+? -->\n)?```python\n((?s:.*?))^```", re.M)

CLASSIFIER = """classifier (float[batch, 3, height, width] pixel_values) => (float[batch, 10] logits)
    <int64[2] axes = {2, 3}> {
    features = Conv(pixel_values, "stem.weight")
    active = Relu(features)
    pooled = ReduceMean <keepdims = 0> (active, axes)
    logits = MatMul(pooled, "classifier.weight")
}"""

DECODER = """decoder (int64[1, 1] token, float[1, length, 8] past) => (float[1, 1, 10] logits, float[1, ?, 8] present)
    <int64[1] axes = {1}> {
    embedded = Gather(table, token)
    present = Concat <axis = 1> (past, embedded)
    context = ReduceMean(present, axes)
    logits = MatMul(context, head)
}"""


def script(page, fragments=False):
    """The page's samples as one program. Each keeps its line number, so that a traceback points into the page."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if fragments or not block[1]:
            program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


@pytest.fixture
def folder(tmp_path):
    """The files that the samples take a reader to have."""
    weights = {"stem.weight": floats(8, 3, 1, 1), "classifier.weight": floats(8, 10)}
    (tmp_path / "model.onnx").write_bytes(model_bytes(CLASSIFIER, **weights))
    (tmp_path / "decoder.onnx").write_bytes(model_bytes(DECODER, table=floats(10, 8), head=floats(8, 10)))
    ferrule.save(ferrule.load(tmp_path / "model.onnx"), tmp_path / "model.fb")
    save_file({"classifier.weight": floats(8, 10, seed=1)}, tmp_path / "tuned.safetensors")
    return tmp_path


def case(page):
    marks = [pytest.mark.opencl] if page.name == "opencl.md" else []
    return pytest.param(page, id=page.relative_to(ROOT).as_posix(), marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if script(page)])
def test_samples_run(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    program = script(page)
    if "ort.install()" in program:  # That cannot be undone, so it gets a process of its own.
        python("-c", program)
    else:
        exec(compile(program, page, "exec"), {"__name__": "__main__"})


def test_every_sample_is_found_and_is_python():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert len(BLOCK.findall(text)) == len(re.findall(r"(?:```|~~~) *py", text, re.I)), page
        compile(script(page, fragments=True), page, "exec")
