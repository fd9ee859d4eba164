"""Finding a model by name: a path, or `hf:OWNER/REPO/FILE` on the Hugging Face hub."""

from __future__ import annotations

import posixpath
from pathlib import Path

from ferrule.errors import MissingFileError, ModelError, UnsupportedError

PREFIX = "hf:"


def locate(model: str) -> Path:
    """The model's file. One on the hub is downloaded into the hub's cache, with the external data that it names."""
    if not model.startswith(PREFIX):
        return Path(model)
    parts = model.removeprefix(PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{model!r} names no file on the hub; write hf:OWNER/REPO/FILE")
    repository, file = "/".join(parts[:2]), parts[2]
    from ferrule.formats.onnx.external import external_files

    path = _download(repository, file)
    for location in sorted(external_files(path)):
        # The loader refuses a location outside the model's folder, so such a file is not worth fetching.
        if not posixpath.isabs(location) and ".." not in location.split("/"):
            _download(repository, posixpath.normpath(posixpath.join(posixpath.dirname(file), location)))
    return path


def optional_file(repository: str, file: str) -> Path | None:
    """A file that a repository may lack. Offline, one that was never fetched counts as lacking."""
    try:
        return _download(repository, file)
    except MissingFileError as error:
        from huggingface_hub.errors import EntryNotFoundError

        if isinstance(error.__context__, EntryNotFoundError):
            return None
        raise


def _download(repository: str, file: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError("hf: models need the `hub` extra; run: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The client's exceptions share no base: they include those of its HTTP library.
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise MissingFileError(
            f"cannot fetch {file} from the hub repository {repository}; check the name and the connection. {reason}"
        ) from None
