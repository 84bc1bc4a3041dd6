"""From the samples of an evaluation to its metrics. Each is a mean over prompts, so that all prompts weigh the same."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.errors import say
from jaxrl_lm.estimators import confidence_interval, majority_at_k, pass_at_k, pass_hat_k

Sample = dict[str, Any]
_UNBOUNDED = ("kl", "log_ratio", "length", "turns")


def mark_correct(samples: Sequence[Sample], threshold: float | None, is_model: bool = False) -> None:
    """Adds `correct`. Without a threshold, only a function's rewards that are all 0 or 1 say what a success is."""
    scored = [x for x in samples if "reward" in x]
    if threshold is None and (is_model or not _are_verdicts(scored, "reward")):
        cause = "a model's scores" if is_model else "not all 0 or 1"
        say(f"The rewards are {cause}, so pass@k needs a threshold: the reward above which a sample is correct.")
        return
    for x in scored:
        x["correct"] = None if x["reward"] is None else x["reward"] > (threshold or 0)


def _are_verdicts(samples: Iterable[Sample], name: str) -> bool:
    return all(x.get(name) in (0, 1, None) for x in samples)


def summarize(
    groups: Sequence[Sequence[Sample]], ks: Sequence[int], confidence: float, bounded: Mapping[str, bool] | None = None
) -> dict[str, dict[str, Any]]:
    """Each metric's `mean`, its interval from `low` to `high`, and the number of `prompts` that it counts.

    `bounded` says which rewards lie from 0 to 1 by their nature. Another is a share only if each value is 0 or 1.
    """
    rows, metrics = [_of_prompt(group, ks) for group in groups], {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [x for row in rows if (x := row.get(name)) is not None]
        if name.startswith(("reward", "env_")):
            shares = (bounded or {}).get(name, _are_verdicts((x for group in groups for x in group), name))
        else:
            shares = name not in _UNBOUNDED
        low, high = confidence_interval(values, confidence=confidence, shares=shares) if values else (np.nan, np.nan)
        mean = np.mean(values) if values else np.nan
        numbers = {"mean": mean, "low": low, "high": high}
        metrics[name] = {key: None if np.isnan(x) else float(x) for key, x in numbers.items()} | {
            "prompts": len(values)
        }
    return metrics


def _of_prompt(samples: Sequence[Sample], ks: Sequence[int]) -> dict[str, float | None]:
    """None is a value that this prompt lacks. A sample without a reward counts in no figure of success."""
    keys = dict.fromkeys(key for x in samples for key in x)
    averaged = [x for start in ("reward", *_UNBOUNDED, "env_") for x in keys if x.startswith(start)]
    values = {name: _mean(x.get(name) for x in samples) for name in averaged}
    values["cut_off"] = _mean(not x["terminated"] for x in samples)
    if "reward" in keys:
        values["missing"] = _mean(x["reward"] is None for x in samples)
    if "answer" in keys:
        values["unparsed"] = _mean(x["answer"] is None for x in samples)
    scored = [x for x in samples if x.get("correct") is not None]
    correct, answers = [x["correct"] for x in scored], [x.get("answer") for x in scored]
    for k in ks if "correct" in keys else ():
        enough = k <= len(scored)
        values[f"pass@{k}"] = pass_at_k(correct, k) if enough else None
        if k > 1:
            values[f"pass^{k}"] = pass_hat_k(correct, k) if enough else None
        if k > 1 and "answer" in keys:
            values[f"maj@{k}"] = majority_at_k(correct, answers, k) if enough else None
    return values


def _mean(values: Iterable[float | None]) -> float | None:
    known = [x for x in values if x is not None]
    return float(np.mean(known)) if known else None
