"""Fills the templates. Jinja escapes every value, so whatever a model or a data set wrote stays text."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from jaxrl_lm.config import flatten
from jaxrl_lm.reports._curves import curves, in_order
from jaxrl_lm.training import RunFolder, read_records


def run_page(folder: RunFolder) -> str:
    """The report of a run as it stands, from the files in its folder alone."""
    record, metrics, evaluations = folder.record(), read_records(folder.metrics), read_records(folder.evaluations)
    held_out = [{"step": x["step"], **x["metrics"]} for x in evaluations if x["metrics"]]
    first, last = (evaluations[0], evaluations[-1]) if evaluations else ({}, {})
    samples = last.get("samples", [])
    return render(
        "run.html",
        name=folder.path.name,
        record=record,
        config={key: x for key, x in flatten(record["config"]).items() if x is not None},
        metrics=metrics,
        held_out=held_out[:1] + held_out[1:][-1:],
        held_out_names=in_order({name for x in held_out for name in x}),
        curves=curves(metrics, held_out),
        last=last,
        samples=list(zip(samples, itertools.chain(first.get("samples", []), itertools.repeat(None)), strict=False)),
        scale=_scale(response["credit"] for x in samples for response in x["sampled"] + x["given"]),
    )


def score_page(scores: Sequence[Mapping[str, Any]], beta: float | None) -> str:
    """Responses coloured by credit or, without `beta`, by log-probability."""
    field = "logp" if beta is None else "credit"
    groups = [list(group) for _, group in itertools.groupby(scores, lambda x: x["row"])]
    return render("score.html", groups=groups, field=field, beta=beta, scale=_scale(x[field] for x in scores))


def _scale(rows: Iterable[Sequence[float | None]]) -> float:
    """The size that gets the full colour. It is a high quantile, so that one outlier does not bleach the rest."""
    sizes = [abs(x) for row in rows for x in row if x is not None and np.isfinite(x)]
    return max(float(np.quantile(sizes, 0.97)), 1e-3) if sizes else 1.0


def _colour(value: float | None, scale: float) -> str:
    if value is None or not np.isfinite(value):
        return "#999"
    return f"rgba({'37,99,235' if value > 0 else '234,88,12'},{0.6 * min(abs(value) / scale, 1):.2f})"


def _number(value: Any, sign: str = "") -> str:
    return f"{value:{sign}.3g}" if isinstance(value, int | float) else "n/a"


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"colour": _colour, "number": _number, "total": lambda x: None if None in x else sum(x)}
    environment.globals["zip"] = zip
    return environment.get_template(template).render(**values)
