"""Writes the report of one run, or the comparison of several."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxrl_lm.errors import UserError
from jaxrl_lm.files import as_path, write_atomically
from jaxrl_lm.reports import run_page, write_comparison
from jaxrl_lm.training import RunFolder


def report(
    workdir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    *,
    metrics: Sequence[str] = (),
) -> Path:
    """Writes a page about finished or unfinished runs, and returns its path.

    Args:
      workdir: the work directory of a run, for its report. A list of them, or a folder of them, gives a comparison
        over seeds, with tables in CSV and LaTeX beside it.
      out: by default `report.html` in the run's folder, or `comparison.html` in the folder of runs or the current one.
      metrics: what a comparison shows, such as `eval/reward` or `train/loss`.
    """
    if out and as_path(out).is_dir():
        raise UserError(f"{out} is a folder. Name a file for the page.")
    if isinstance(workdir, str | os.PathLike):
        folder = RunFolder(workdir)
        if folder.is_run() and not metrics:
            write_atomically(path := as_path(out) if out else folder.report, run_page(folder))
            return path
        given, home = [folder], folder.path
    else:
        given, home = [RunFolder(x) for x in workdir], Path()
    if not given:
        raise UserError("There are no runs to compare. Give at least one work directory.")
    runs = {str(run.path): run for folder in given for run in _runs_in(folder)}
    path = as_path(out) if out else home / "comparison.html"
    write_comparison(list(runs.values()), path, [metrics] if isinstance(metrics, str) else metrics)
    return path


def _runs_in(folder: RunFolder) -> list[RunFolder]:
    if not folder.is_run() and folder.path.is_dir():
        inside = [RunFolder(x) for x in sorted(folder.path.iterdir(), key=str) if x.is_dir()]
        if runs := [x for x in inside if x.is_run()]:
            return runs
    folder.record()  # Says what is wrong with it.
    return [folder]
