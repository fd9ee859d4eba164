"""The importer's tables against ONNX's schemas."""

import inspect

from onnx import defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def
from support.onnx_ops import ops_table
from support.processes import python

from ferrule.formats.onnx.entries import MODULES
from ferrule.formats.onnx.precheck import NEWEST_OPSETS
from ferrule.formats.onnx.registry import find_entry
from ferrule.formats.onnx.schemas import has_function_body


def test_table_of_ops_is_current():
    assert ops_table.PAGE.read_text() == ops_table.page(), "run python tests/support/onnx_ops/ops_table.py"


def test_each_op_is_listed_under_the_one_module_that_registers_it():
    script = """
import importlib, inspect, pkgutil
from ferrule.formats.onnx import entries, registry
def record(*names, since=1, domain=""):
    frame = inspect.currentframe()
    while frame.f_code.co_name != "<module>":
        frame = frame.f_back
    print(*(f"{domain}:{name}:{frame.f_globals['__name__']}" for name in names))
    return lambda build: build
registry.onnx_op = record
for module in pkgutil.walk_packages(entries.__path__, f"{entries.__name__}."):
    importlib.import_module(module.name)
"""
    listed = {f"{domain}:{name}:{module}" for (domain, name), module in MODULES.items()}
    assert set(python("-c", script)[0].split()) == listed, "mend the table in formats/onnx/entries/__init__.py"


def test_newest_opsets_are_those_of_onnx():
    assert (NEWEST_OPSETS[""], NEWEST_OPSETS["ai.onnx.ml"]) == (defs.onnx_opset_version(), defs.onnx_ml_opset_version())


def test_every_standard_op_is_supported_in_every_opset():
    rows = [*ops_table.rows(""), *ops_table.rows("ai.onnx.ml")]
    assert len(rows) > 200
    # ONNX Runtime does not run the first versions of the recurrent layers either.
    lacking = {name: set(defined) - set(supported) for name, defined, supported in rows if defined != supported}
    assert lacking == {name: set(range(1, 7)) for name in ("GRU", "LSTM", "RNN")}


def test_every_version_that_onnx_runtime_runs_in_the_default_domain_is_supported():
    kernels = [(kernel.op_name, kernel.version_range[0]) for kernel in get_all_opkernel_def() if not kernel.domain]
    assert len(kernels) > 500
    assert [
        (name, n) for name, n in kernels if not find_entry("", name, n) and not has_function_body("", name, n)
    ] == []


def test_entries_take_every_attribute_of_their_schemas():
    lacking = set()
    for domain in ("", "ai.onnx.ml"):
        for name, defined, _ in ops_table.rows(domain):
            for opset in defined:
                entry = find_entry(domain, name, opset)
                if entry and defs.has(name, opset, domain):
                    parameters = entry.signature.parameters
                    if all(parameter.kind != inspect.Parameter.VAR_KEYWORD for parameter in parameters.values()):
                        attributes = defs.get_schema(name, opset, domain).attributes
                        lacking |= {(name, attribute) for attribute in attributes.keys() - parameters.keys()}
    assert lacking == set()
