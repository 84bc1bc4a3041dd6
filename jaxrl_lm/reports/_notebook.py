"""Shows a page in a notebook."""

import dataclasses
import html
import os

from jaxrl_lm.errors import UserError
from jaxrl_lm.files import as_path


@dataclasses.dataclass(frozen=True)
class _Frame:
    page: str = dataclasses.field(repr=False)
    height: int

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles out of the notebook, and runs no script."""
        style = f"width:100%;height:{self.height}px;border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.page)}"></iframe>'


def show(page: str | os.PathLike[str], *, height: int = 600) -> object:
    """As the last line of a notebook's cell, shows a page of `report`, `sweep` or `score`, or a run's report.

    Args:
      page: the page's file, or the work directory of a run.
      height: in pixels.
    """
    path = as_path(page)
    path = path / "report.html" if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"There is no page at {path}.")
    return _Frame(path.read_text(encoding="utf-8"), int(height))
