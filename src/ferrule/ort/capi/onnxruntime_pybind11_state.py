"""ONNX Runtime's exception classes. What a session raises is one of these and also one of `ferrule.errors`."""

from ferrule.errors import FerruleError

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(FerruleError):
    """Shapes do not fit, or a run could not finish."""


class InvalidArgument(FerruleError):
    """A feed, an output name or an index is wrong."""


class NoSuchFile(FerruleError):
    """A model, or a file that it needs, is not there."""


class InvalidProtobuf(FerruleError):
    """A file or buffer is not a model."""


class InvalidGraph(FerruleError):
    """A model is ill-formed."""


class NotImplemented(FerruleError):
    """A model or an option asks for something that ferrule cannot do."""


class RuntimeException(FerruleError):
    """A run met a value that it cannot compute with."""


# Never raised. They exist because callers name them in `except` clauses.


class EngineError(FerruleError): ...


class EPFail(FerruleError): ...


class ModelLoaded(FerruleError): ...


class NoModel(FerruleError): ...


class NotFound(FerruleError): ...
