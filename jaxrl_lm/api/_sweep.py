"""Trains a run for every combination of recipes and config values."""

import collections
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxrl_lm.api._arguments import Recipe, as_config
from jaxrl_lm.api._report import report
from jaxrl_lm.api._runs import train
from jaxrl_lm.config import flatten, resolve
from jaxrl_lm.errors import UserError, say, summarize
from jaxrl_lm.files import as_path
from jaxrl_lm.recipes import get_config
from jaxrl_lm.reports import is_incidental
from jaxrl_lm.training import RunFolder, build_streams

_MOST_RUNS = 10_000
_LONGEST_NAME = 200


def sweep(
    recipes: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Recipe],
    workdir: str | os.PathLike[str],
    over: Mapping[str, Sequence[Any] | Mapping[str, Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Trains or resumes each combination in turn, and returns the path of the page that compares them.

    A run that fails does not keep the others from running. Its error is raised at the end.

    Args:
      recipes: a recipe's name or file, a list of them, or recipes and configs by a name of your choice.
      workdir: gets a work directory for each run, such as `dpo,loss.beta=0.1,seed=0`.
      over: the values of each config key, such as `{"seed": range(3)}`. Values that are no number or text, such as
        functions, go in a dictionary by a name of your choice.
      overrides: what all runs have in common, as for `train`.
    """
    if jax.process_count() > 1:
        raise UserError("A sweep runs on one host. On several, give each run to train, and compare them with report.")
    runs, folder = dict(_combinations(recipes, over or {}, flatten(overrides or {}))), as_path(workdir)
    if RunFolder(folder).is_run():
        raise UserError(f"{folder} is the work directory of one run. Give the sweep a folder of its own.")
    for name, (config, settings) in runs.items():  # A mistake in the last run should not wait for the others.
        try:
            build_streams(resolve(config, settings, get_config))
        except UserError as error:
            raise UserError(f"{name}: {error}") from error

    failures = []
    for number, (name, (config, settings)) in enumerate(runs.items(), 1):
        say(f"Run {number} of {len(runs)}: {name}")
        try:
            train(config, folder / name, settings)
        except Exception as error:  # Such as a batch size that does not fit in memory.
            failures.append(f"{name}: {error if isinstance(error, UserError) else summarize(error)}")
            say(failures[-1])
    # A run that failed on its way still counts, or a mean would be of the survivors.
    if begun := [folder / name for name in runs if RunFolder(folder / name).is_run()]:
        page = report(begun, folder / "comparison.html")
    if failures:
        raise UserError("\n".join([f"{len(failures)} of {len(runs)} runs failed.", *failures]))
    return page


def _combinations(
    recipes: Any, over: Mapping[str, Any], common: dict[str, Any]
) -> Iterator[tuple[str, tuple[Any, dict[str, Any]]]]:
    """Each run's name, config and overrides. Seeds change slowest, so a stopped sweep has tried every setting."""
    if both := sorted(over.keys() & common.keys()):
        raise UserError(f"{', '.join(both)} is swept and also set for all runs. Remove one of the two.")
    for key in filter(is_incidental, over):
        raise UserError(f"{key} does not change a run's results, so runs that differ in it cannot be compared.")
    if isinstance(recipes, ConfigDict):
        raise UserError('Give the config a name, as in {"mine": config}.')
    if not isinstance(recipes, Mapping):
        listed = [recipes] if isinstance(recipes, str | os.PathLike) else list(recipes)
        recipes = _by_name("The recipes", [(Path(x).stem, x) for x in listed])
    configs = {name: as_config(x) for name, x in recipes.items()}
    axes = {"": _by_name("The recipes", list(configs.items()))} | {key: _values(key, over[key]) for key in sorted(over)}
    order = sorted(axes, key=lambda key: key != "seed")
    for count, labels in enumerate(itertools.product(*(axes[key] for key in order))):
        if count == _MOST_RUNS:
            raise UserError(f"A sweep may have up to {_MOST_RUNS} runs.")
        chosen = dict(zip(order, labels, strict=True))
        values = {key: axes[key][label] for key, label in chosen.items()}
        keys = sorted(over, key=lambda key: (key == "seed", key))
        name = ",".join([_safe(chosen[""]), *(f"{_safe(key)}={_safe(chosen[key])}" for key in keys)])
        if len(name) > _LONGEST_NAME:
            raise UserError(f"The folder name {name} has more than {_LONGEST_NAME} characters. Sweep fewer keys.")
        yield name, (values.pop(""), common | values)


def _values(key: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return _by_name(key, [(str(name), x) for name, x in given.items()])
    if isinstance(given, str) or not hasattr(given, "__len__"):
        raise UserError(f"To sweep {key}, give a list of values, not {given!r}.")
    if len(given) > _MOST_RUNS:
        raise UserError(f"A sweep may have up to {_MOST_RUNS} runs, and {key} has {len(given)} values.")
    if any(" at 0x" in str(x) for x in given):  # Its folder could not be found again.
        raise UserError(f'The values of {key} need names. Give them as {{"name": value, ...}}.')
    return _by_name(key, [(str(x), x) for x in given])


def _by_name(what: str, items: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if not items:
        raise UserError(f"{what}: there is nothing to sweep. Give at least one value.")
    # Some file systems ignore case.
    if twice := [name for name, count in collections.Counter(x.lower() for x, _ in items).items() if count > 1]:
        raise UserError(f"{what}: {twice[0]} is given twice, so two runs would share a folder.")
    return dict(items)


def _safe(text: str) -> str:
    """The text if it can be part of a folder's name, and otherwise its end with a hash of the whole."""
    if re.fullmatch(r"(?!\.)[\w.+-]{1,48}", text, re.ASCII):
        return text
    end = re.sub(r"[^\w+-]+", "_", text, flags=re.ASCII)[-32:].strip("_")
    return f"{end}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"
