"""Makes `import onnxruntime` find ferrule, for libraries that cannot be edited."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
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
_TOOLS = ("quantization", "transformers")


def _own_name(name: str) -> str:
    return f"{__package__}{name.removeprefix(_NAME)}"


class _Alias(Loader):
    """Gives ferrule's module itself, so that its classes are the same under either name."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_own_name(module.__name__))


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

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        """The tools are imported when they are asked for. The other modules are in `sys.modules` already."""
        top, *rest = name.split(".")
        if top != _NAME or not rest or rest[0] not in _TOOLS or (own := find_spec(_own_name(name))) is None:
            return None
        return ModuleSpec(name, _Alias(), origin=own.origin, is_package=own.submodule_search_locations is not None)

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
