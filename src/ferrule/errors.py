"""The exceptions that ferrule raises on purpose. Each says where, what was found and what to try."""


class FerruleError(Exception):
    """The base of them all."""


class ModelError(FerruleError, ValueError):
    """A file or buffer is not a valid model."""


class MissingFileError(ModelError, FileNotFoundError):
    """A model, or a file that it needs, is not there."""


class UnsupportedError(FerruleError, NotImplementedError):
    """A valid model or option asks for something that ferrule cannot do."""


class GraphError(FerruleError, ValueError):
    """A graph is ill-formed, or an edit would make it so."""


class ShapeError(GraphError):
    """An op does not accept the element types or shapes of its inputs."""


class FeedError(FerruleError, ValueError):
    """The inputs or output names given to a program do not fit it."""


class RunError(FerruleError, RuntimeError):
    """A run met a value that it cannot compute with."""


class IndexRangeError(RunError, IndexError):
    """An index lies outside the axis that it selects from."""


class DivisionError(RunError, ZeroDivisionError):
    """An integer was divided by zero."""


class LimitError(FerruleError, MemoryError):
    """A model or a run asks for more memory or nesting than is allowed."""


def index_error(index: int, axis: int, size: object, where: str = "") -> IndexRangeError:
    return IndexRangeError(f"{where}got index {index}, but axis {axis} has {size} entries")
