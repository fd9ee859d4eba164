"""A Matplotlib figure that a notebook can show. Importing this imports Matplotlib."""

from __future__ import annotations

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """It offers a picture of itself, so it needs no pyplot, which would choose a back end and keep it alive."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()
