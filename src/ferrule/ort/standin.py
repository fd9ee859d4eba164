"""Makes `import onnxruntime` find ferrule, for libraries that cannot be edited."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

_NAME = "onnxruntime"
# Libraries reach into these for classes and exceptions. Each gets every public name.
_MODULES = (
    "",
    ".capi",
    ".capi._pybind_state",
    ".capi.onnxruntime_pybind11_state",
    ".capi.onnxruntime_inference_collection",
)


class _Metadata(Distribution):
    """What `importlib.metadata.version("onnxruntime")` reads."""

    def __init__(self, version: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {version}\nSummary: ferrule, standing in\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(DistributionFinder):
    def __init__(self, version: str) -> None:
        self._metadata = _Metadata(version)

    def find_spec(self, *arguments: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        # Only on request by name: listings of the environment should show what is really there.
        if context and (context.name or "").lower() == _NAME:
            yield self._metadata


def stand_in(members: Mapping[str, Any]) -> None:
    """Register modules with these members under ONNX Runtime's names. A second call changes nothing."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if sys.modules.get(_NAME):
        warnings.warn(
            "onnxruntime is imported already, and whatever imported it keeps it; call ort.install() first", stacklevel=3
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    for suffix in _MODULES:
        module = sys.modules[_NAME + suffix] = module_from_spec(ModuleSpec(_NAME + suffix, None, is_package=True))
        vars(module).update(members, __file__=__file__)
        if suffix:
            parent, _, child = module.__name__.rpartition(".")
            setattr(sys.modules[parent], child, module)
    sys.meta_path.insert(0, _Finder(members["__version__"]))
