"""The files that a build writes, and the models that it refuses."""

import re

import numpy as np
import pytest
from support.c_library.driving import WARNINGS, Driver, command, run
from support.models import floats, model_bytes
from support.processes import python

import ferrule
from ferrule.c_library.layout import Result
from ferrule.errors import FeedError, UnsupportedError

SUMS = """sums (float[batch, width] x, float[batch, width] total) => (float[batch, width] y, float[batch, width] sum) {
    sum = Add(total, x)
    y = Add(sum, x)
}"""


def doubling(name="x"):
    x = ferrule.parameter(name, np.float32, [name])
    return ferrule.Graph([x], {name + "!": x + x})


def test_from_the_command_line_through_cmake_to_the_example(tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(model_bytes(SUMS))
    folder, options = tmp_path / "my sums", ("--shape", "width=3", "--state", "total=sum")
    python("-m", "ferrule", "build", model, "-o", folder, *options, PATH="")  # With no compiler to be found.
    header = (folder / "my_sums.h").read_text()
    assert "// 0: 'x' float32[batch, 3]\n#define MY_SUMS_INPUTS 1" in header and "MY_SUMS_STATES 1" in header
    command("cmake", "-S", folder, "-B", tmp_path / "made", f"-DCMAKE_C_FLAGS={' '.join(WARNINGS)}")
    command("cmake", "--build", tmp_path / "made")
    np.float32([1, 2, 3.5]).tofile(data := tmp_path / "x.bin")
    example = str(tmp_path / "made" / "my_sums_example"), folder / "my_sums.weights"
    assert command(*example) == "y [1, 3] 0 0 0\n"
    assert command(*example, f"1x3:{data}") == "y [1, 3] 2 4 7\n"
    assert "does not fit the shape" in command(*example, f"2x3:{data}", status=1)
    assert "must have 3" in command(*example, "1x4", status=1)


def test_names_stay_text(tmp_path):
    name = 'a */ "\n#error b\r#error c ??/\\\n@name@ %n \N{RIGHT-TO-LEFT OVERRIDE}\N{SNOWMAN} ???/'
    driver = Driver(doubling(name), tmp_path)
    assert driver.library.header.read_bytes().isascii()
    (answer,) = driver(run(x := floats(3)))
    np.testing.assert_array_equal(answer.tensors[name + "!"], x + x)


def test_the_header_has_the_statuses_of_the_code(tmp_path):
    header = ferrule.build(doubling(), tmp_path).header.read_text()
    listed = re.findall(r"FERRULE_(\w+) = (\d+)", header.partition("} ferrule_status")[0])
    assert listed == [(result.name, str(result.value)) for result in Result]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'g (float[2, 2] x) => (float[2, 2] y) { ["spell"] s = Cast<to = 8>(x) y = Cast<to = 1>(s) }',
            "host ops.*Cast.*spell",
        ),
        ("g (string[2] words, float[2] x) => (float[2] y) { y = Neg(x) }", "input 'words' is string"),
        ("g (float[] x) => (float[] y) { y = Neg(x) }", "rank of the input 'x'.*--shape"),
    ],
)
def test_what_needs_python_is_refused_by_name(text, message, tmp_path):
    with pytest.raises(UnsupportedError, match=message):
        ferrule.build(ferrule.load(model_bytes(text)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "arm"}, UnsupportedError, "choose from host, x86-64-avx2"),
        ({"precision": "low"}, UnsupportedError, "no precision"),
        ({"name": "a b"}, UnsupportedError, "cannot be named"),
        ({"name": "../up"}, UnsupportedError, "cannot be named"),
        ({"name": "pthread"}, UnsupportedError, "cannot be named"),
        ({"shapes": {"z": (1,)}}, FeedError, "no input named 'z'"),
        ({"shapes": {"x": (1, 2)}}, FeedError, "rank 2"),
    ],
)
def test_bad_options(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        ferrule.build(doubling(), tmp_path, **options)


def test_a_users_files_are_kept_and_a_build_repeats(tmp_path):
    folder = tmp_path / "time"
    library = ferrule.build(doubling(), folder)
    assert library.name == "model_time"
    contents = [path.read_bytes() for path in library[1:]]
    for name in ("example.c", "CMakeLists.txt", "mine.h"):
        (folder / name).write_text("edited")
    assert [path.read_bytes() for path in ferrule.build(doubling(), folder)[1:]] == contents
    with pytest.raises(FileExistsError, match="would be lost"):
        ferrule.build(doubling(), folder, name="mine")
    with pytest.raises(NotADirectoryError):
        ferrule.build(doubling(), folder / "mine.h")
    assert [path.read_bytes() for path in folder.iterdir()].count(b"edited") == 3
