"""`ferrule inspect`, and the page that it writes."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import floats, model, model_bytes
from support.samediff.sketches import collatz

import ferrule
from ferrule import ops
from ferrule.cli import main
from ferrule.tooling.layout import place

DENSE = """g (float[batch,64] x) => (float[batch,32] y, float[batch,32] z) {
  [product] p = MatMul(x, w) [shift] q = Add(p, b) [clip] r = Relu(q) [soft] y = Softmax(r) [wave] z = Sin(r) }"""
MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!--{{script}}\x1b[31m[bold]"


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a model, and returns stdout, or stderr if it is expected to fail."""
    monkeypatch.chdir(tmp_path)
    Path("dense.onnx").write_bytes(model_bytes(DENSE, w=floats(64, 32), b=floats(32)))

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["ferrule", "inspect", "--seconds", "0", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed.err if status else json.loads(printed.out) if "--json" in line else printed.out

    return run


def hostile():
    proto = model(DENSE, w=floats(64, 32), b=floats(32))
    proto.graph.name = proto.graph.node[0].name = MARKUP
    proto.graph.input[0].name = proto.graph.node[0].input[0] = f"<b>{MARKUP}"
    onnx.save(proto, "hostile.onnx")
    return "hostile.onnx"


def test_the_report(inspect):
    report = inspect("dense.onnx --json --shape batch=5")
    assert report["inputs"] == [{"name": "x", "type": "float32[batch, 64]", "kind": "placeholder", "stored": False}]
    assert [each["name"] for each in report["outputs"]] == ["y", "z"]
    assert report["ops"] == dict.fromkeys(["MatMul", "Add", "Relu", "Softmax", "Sin"], 1)
    assert report["parameters"]["by_type"]["float32"] - 65 * 32 in (0, 1)  # Relu has a zero.
    assert report["flops"] == 2 * 5 * 64 * 32 and report["composites"] == {"Softmax": 1} and not report["host_ops"]
    first, *others = report["steps"]
    assert first["nodes"] == ['MatMul "product"', 'Add "shift"', 'Relu "clip"'] and first["seconds"] > 0
    assert [step["reads"] for step in others] == [[0], [0]]
    assert [step["unfused"] for step in others if 'Sin "wave"' in step["nodes"]] == [
        "2 steps read the result of step 0"
    ]


def test_the_text(inspect):
    text = inspect("dense.onnx --steps")
    assert "1 x MatMul + Add + Relu" in text and "4.1 kFLOP" in text
    assert re.search(r'\n +0 .*Gemm.*Relu "clip"', text) and "not an epilogue: 2 steps read" in text
    assert "FLOP" not in inspect("dense.onnx --static")


def test_a_rule_says_why_it_declined(inspect):
    x = ferrule.parameter("x", np.float32, [4, 8])
    weights = ops.softmax(x @ ops.transpose(x))
    ferrule.save(ferrule.Graph([x], {"y": weights @ x, "weights": weights}), "model.ferrule")
    reasons = {each["rule"]: each["reason"] for each in inspect("model.ferrule --json")["declined"]}
    assert "softmax that only this product reads" in reasons["recognize_attention"]


def test_each_stage_and_the_code(inspect):
    assert "float32[batch, 32] = MatMul" in inspect("dense.onnx --graph imported --static")
    assert "float32[7, 32] = MatMul" in inspect("dense.onnx --graph specialized --shape batch=7")
    Path("gelu.onnx").write_bytes(
        model_bytes(
            "g (float[9] x) => (float[9] y) { a = Div(x, r) e = Erf(a) s = Add(e, o) m = Mul(x, s) y = Mul(m, h) }",
            **{name: np.array(value, np.float32) for name, value in {"r": 2**0.5, "o": 1, "h": 0.5}.items()},
        )
    )
    assert "Divide" in inspect("gelu.onnx --graph specialized")
    assert "Divide" not in inspect("gelu.onnx --graph rewritten")
    assert re.search(r"fmadd|mulps|fmla", inspect("dense.onnx --assembly 0"))


def test_loops_and_host_ops(inspect):
    Path("loop.fb").write_bytes(collatz().bytes())
    report = inspect("loop.fb --json -i n=6 --html page.html")
    assert any("write_list" in name for name in report["host_ops"])
    assert [step["runs"] for step in report["steps"] if step["kernel"] == "Host write_list"] == [8]
    assert "region 0 of Loop" in inspect("loop.fb --graph imported")


def test_a_model_that_made_up_inputs_do_not_suit_is_still_described(inspect):
    text = "g (float[n] x) => (float[7,11] y) { s = Constant<value_ints=[7,11]>() y = Reshape(x, s) }"
    Path("picky.onnx").write_bytes(model_bytes(text))
    assert re.search(r"(?s)1 Reshape.*not run.*--shape", inspect("picky.onnx"))
    assert "--shape" in inspect("picky.onnx --steps", status=2)
    assert "not_run" not in inspect("picky.onnx --json --shape 77")


def page_data():
    return json.loads(re.search(r'type="application/json">(.*?)</script>', Path("page.html").read_text("utf-8"))[1])


def test_the_page_is_drawn_without_a_run_and_shows_the_sizes_of_one(inspect):
    text = "g (float[n] x) => (float[7,11] y) { s = Constant<value_ints=[7,11]>() z = Neg(x) y = Reshape(z, s) }"
    Path("picky.onnx").write_bytes(model_bytes(text))
    for options, type, advice in (("", "[n]", True), ("--static", "[n]", False), ("--shape 77", "[77]", False)):
        inspect(f"picky.onnx --html page.html {options}")
        data = page_data()
        assert {box["title"]: box["type"] for box in data["model"]}["Neg"] == f"float32{type}"
        assert ("--shape" in data.get("not_run", ""), bool(data["steps"])) == (advice, type == "[77]")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--graph nowhere", "choose from imported"),
        ("--assembly 99", "--steps lists them"),
        ("--static --steps", "leave out --static"),
        ("--html absent/page.html", "folder that exists"),
        ("--html dense.onnx", "replace the model"),
    ],
)
def test_bad_options(inspect, options, message):
    assert message in inspect(f"dense.onnx {options}", status=2)


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_names_stay_text(inspect):
    for options in ("--steps --html page.html", "--graph imported"):
        text = inspect(f"{hostile()} {options}")
        assert "\x1b" not in text and "[bold]" in text
    tags = Tags(Path("page.html").read_text("utf-8")).found
    assert [tag for tag, _ in tags if tag in ("script", "img", "b")] == ["script", "script"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags)


@pytest.mark.skipif(not os.environ.get("FERRULE_BROWSER"), reason="set FERRULE_BROWSER to Chromium's command")
def test_a_browser_draws_the_page(inspect, tmp_path):
    inspect(f"{hostile()} --html page.html")
    command = [
        shutil.which(os.environ["FERRULE_BROWSER"]),
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={tmp_path}/b",
    ]
    command += ["--disable-background-networking", "--dump-dom", f"{(tmp_path / 'page.html').as_uri()}#step-0"]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    tags = Tags(page).found
    assert "<title>hostile.onnx</title>" in page and not any(tag in ("img", "b") for tag, _ in tags)
    classes = [attributes["class"] for tag, attributes in tags if tag == "g"]
    assert len(classes) == 8 + 3 and sum("chosen" in each for each in classes) == 3 + 1


@pytest.mark.parametrize("seed", range(5))
def test_boxes_do_not_overlap_and_edges_lead_down(seed):
    chance = random.Random(seed)
    sources = [chance.sample(range(box), min(box, chance.randrange(3))) for box in range(400)]
    places = place(sources)
    assert len(set(places)) == len(places)
    assert all(places[source][1] < places[box][1] for box, read in enumerate(sources) for source in read)
