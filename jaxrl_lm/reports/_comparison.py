"""The page and the tables that compare several runs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.files import write_atomically
from jaxrl_lm.reports._curves import MAX_POINTS, bands, in_order, palette
from jaxrl_lm.reports._groups import Seeds, by_experiment, summary
from jaxrl_lm.reports._pages import render
from jaxrl_lm.reports._tables import as_cells, as_csv, as_latex
from jaxrl_lm.training import RunFolder

_HEADLINES = ("reward", "kl", "accuracy", "loss")


def write_comparison(folders: Sequence[RunFolder], page: Path, wanted: Sequence[str]) -> None:
    """Writes the page, and beside it the tables."""
    groups = by_experiment(folders)
    found = {x for group in groups for x in group.metrics()}
    known = [
        f"{kind}/{name}"
        for kind in ("eval", "train")
        for name in in_order({x.removeprefix(f"{kind}/") for x in found if x.startswith(f"{kind}/")})
    ]
    for metric in wanted:
        if metric not in found:
            raise UserError(f"No run has {metric}.{did_you_mean(metric, known)} They have: {', '.join(known)}.")
    columns, colours = list(wanted) or _headlines(known), palette(len(groups))
    text = render(
        "comparison.html",
        groups=groups,
        colours=colours,
        results=as_cells(groups, columns),
        curves={metric: bands([_band(x, metric) for x in groups], colours) for metric in wanted or known},
        differences=_differences(groups),
    )
    write_atomically(page.with_name(f"{page.stem}-table.csv"), as_csv(groups, wanted or known))
    write_atomically(page.with_name(f"{page.stem}-table.tex"), as_latex(groups, columns))
    write_atomically(page, text)


def _headlines(known: Sequence[str]) -> list[str]:
    held_out, train = ([x for name in _HEADLINES if (x := f"{kind}/{name}") in known] for kind in ("eval", "train"))
    return held_out or train


def _band(group: Seeds, metric: str) -> np.ndarray:
    """Rows of steps, means, lower ends and upper ends. A long run is averaged in stretches before the runs are."""
    steps, values = group.series(metric)
    stretches = np.array_split(np.arange(len(steps)), min(len(steps), MAX_POINTS)) if len(steps) else []
    return np.array([(steps[x].mean(), *summary(values[:, x].mean(1))) for x in stretches]).reshape(-1, 4).T


def _differences(groups: Sequence[Seeds]) -> list[list[str]]:
    keys = sorted({key for group in groups for key in group.settings})
    rows = [[key, *(str(x.settings.get(key, ""))[:120] for x in groups)] for key in keys]
    differs = [len({repr(x.settings.get(key)) for x in groups}) > 1 for key in keys]
    runs = ["runs", *(", ".join(folder.path.name for folder in x.folders) for x in groups)]
    return [["", *(x.name for x in groups)], *(row for row, keep in zip(rows, differs, strict=True) if keep), runs]
