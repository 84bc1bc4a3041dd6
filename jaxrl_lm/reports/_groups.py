"""Sorts runs into groups that differ by their seed alone, and averages each group's metrics."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.config import flatten, may_change
from jaxrl_lm.data import digest
from jaxrl_lm.errors import UserError
from jaxrl_lm.estimators import confidence_interval
from jaxrl_lm.training import RunFolder, read_records

Log = Mapping[int, Mapping[str, Any]]  # By step.
_SEED = re.compile(r",seed=\d+$|[_-]?seed[=_-]?\d+(?!.*,seed=)")  # In a folder's name, from a sweep or by hand.
_FINGERPRINTS = ("data", "weights", "code")


@dataclasses.dataclass(frozen=True)
class Seeds:
    """Runs of one experiment."""

    name: str
    folders: Sequence[RunFolder]
    settings: Mapping[str, Any]
    logs: Mapping[str, Sequence[Log]]  # For "eval" and "train", that of each run.

    def metrics(self) -> set[str]:
        return {f"{kind}/{x}" for kind, logs in self.logs.items() for log in logs for row in log.values() for x in row}

    def series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps that all runs have, and the `[runs, steps]` values, which are NaN where a run has none."""
        kind, _, name = metric.partition("/")
        steps = sorted(set.intersection(*map(set, self.logs[kind])))
        return np.array(steps), np.array([[log[x].get(name) for x in steps] for log in self.logs[kind]], float)

    def final(self, metric: str) -> dict[str, Any] | None:
        """At the last evaluation that all runs have, or over the last tenth of their common training steps."""
        steps, values = self.series(metric)
        if not len(steps) or np.isnan(values).all():
            return None
        count = 1 if metric.startswith("eval/") else -(-len(steps) // 10)
        mean, low, high = summary(values[:, -count:].mean(1))
        return {"step": int(steps[-1]), "runs": len(values), "mean": mean, "low": low, "high": high}


def summary(values: np.ndarray) -> tuple[float, float, float]:
    """The mean over runs and its 95% interval. A run without a value makes all NaN, as leaving it out would flatter."""
    return float(values.mean()), *confidence_interval(values.tolist())


def by_experiment(folders: Sequence[RunFolder]) -> list[Seeds]:
    members: dict[str, dict[int, RunFolder]] = {}
    for folder in folders:
        record = folder.record()
        runs, seed = members.setdefault(json.dumps(_settings(record), sort_keys=True), {}), record["config"]["seed"]
        if seed in runs:
            raise UserError(
                f"{runs[seed].path} and {folder.path} have the same settings and the same seed, so they are not two "
                "samples. Leave one out."
            )
        runs[seed] = folder
    groups: list[Seeds] = []
    for settings, runs in members.items():
        own = [runs[seed] for seed in sorted(runs)]
        logs = {
            "eval": [{x["step"]: x["metrics"] for x in read_records(run.evaluations)} for run in own],
            "train": [{x["step"]: x for x in read_records(run.metrics)} for run in own],
        }
        groups.append(Seeds(_name(own, [x.name for x in groups]), own, json.loads(settings), logs))
    return groups


def is_incidental(key: str) -> bool:
    """Whether a config key leaves a run's results as they are. The length may change on a resume, but is not such."""
    return may_change(key) and key not in ("steps", "epochs", "schedule_steps")


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a run's results besides the seed."""
    sections = {"": flatten(record["config"])} | {f"{kind} of ": record[kind] for kind in _FINGERPRINTS}
    sections["files of "] = {key: digest(sorted(x.items())) for key, x in record.get("files", {}).items()}
    for earlier in record.get("earlier_code", ()):
        own = {key: digest([x, earlier["files"].get(key)]) for key, x in earlier["code"].items()}
        sections[f"until step {earlier['until_step']}, code of "] = own
    return {
        prefix + key: x
        for prefix, section in sections.items()
        for key, x in section.items()
        if key != "seed" and x is not None and not is_incidental(key)
    }


def _name(folders: Sequence[RunFolder], taken: Sequence[str]) -> str:
    names = [_SEED.sub("", x.path.name) or x.path.parent.name for x in folders]
    name = os.path.commonprefix(names).rstrip(",_-=") or names[0]  # noqa: RUF071 (these are no paths)
    return next(x for x in (name, *(f"{name} ({i + 2})" for i in range(len(taken)))) if x not in taken)
