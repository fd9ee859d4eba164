"""Where the Hugging Face hub's client keeps the files that a model's folder links to.

`CACHE/REPOSITORY/snapshots/REVISION/FILE` links into `CACHE/REPOSITORY/blobs`, and that may link on into `CACHE/blobs`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

_SHARED_MARK = ".huggingface-shared-blobs"
_MOST_LINKS = 40  # As on Linux.


def blob_folders(path: Path) -> Iterator[Path]:
    """The stores behind each snapshot that a file or a folder lies in, or leads through by links."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        for folder in path.parents:
            if folder.name == "snapshots" and "--" in folder.parent.name:
                own, shared = folder.parent / "blobs", folder.parent.parent / "blobs"
                stores = [own, shared] if os.path.isfile(shared / _SHARED_MARK) else [own]
                # A store that is itself a link could lead anywhere.
                yield from (store for store in stores if not os.path.islink(store))
        if not os.path.islink(path):
            return
        path = path.parent / path.readlink()
