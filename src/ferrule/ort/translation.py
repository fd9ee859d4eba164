"""Turns ferrule's exceptions into ones that code written for ONNX Runtime catches too."""

from __future__ import annotations

from functools import cache

from ferrule import errors
from ferrule.errors import FerruleError
from ferrule.ort.capi import onnxruntime_pybind11_state as state

# Where ONNX Runtime spreads one kind of fault over several classes, ours is all of them.
_COUNTERPARTS: dict[type, tuple[type[FerruleError], ...]] = {
    errors.MissingFileError: (state.NoSuchFile,),
    errors.ModelError: (state.InvalidProtobuf, state.InvalidGraph, state.InvalidArgument, state.Fail),
    errors.UnsupportedError: (state.NotImplemented, state.InvalidGraph, state.Fail),
    errors.ShapeError: (state.Fail, state.InvalidArgument, state.RuntimeException),
    errors.GraphError: (state.InvalidGraph, state.InvalidArgument, state.Fail),
    errors.FeedError: (state.InvalidArgument,),
    errors.IndexRangeError: (state.InvalidArgument, state.Fail),
    FerruleError: (state.Fail, state.RuntimeException),
}


def translated(error: FerruleError, *also: type[Exception]) -> FerruleError:
    """`error` as an instance of its own class, of ONNX Runtime's, and of any others."""
    return _build(type(error), str(error), also).with_traceback(error.__traceback__)


def _build(own: type, message: str, also: tuple[type, ...]) -> FerruleError:
    return _joined(own, also)(message)


@cache
def _joined(own: type[FerruleError], also: tuple[type, ...]) -> type[FerruleError]:
    theirs = next(_COUNTERPARTS[base] for base in own.__mro__ if base in _COUNTERPARTS)
    if issubclass(own, theirs):
        return own
    # Pickle cannot find this class by name, and process pools send exceptions back pickled.
    members = {"__module__": state.__name__, "__reduce__": lambda self: (_build, (own, str(self), also))}
    return type(theirs[0].__name__, (*theirs, own, *also), members)
