"""Compares the episodes of each group, two at a time and in both orders."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_lm.judges._function import TEXT_KEYWORDS, TRL_KEYWORDS, RewardFunction, Row
from jaxrl_lm.judges._services import RewardContext

PAIRWISE_KEYWORDS = (*TRL_KEYWORDS, *TEXT_KEYWORDS, "opponents", "opponent_ids", "opponent_texts")


def compare(
    function: RewardFunction,
    rows: Sequence[Row],
    completions: Sequence[Sequence[Any]],
    ids: Sequence[Sequence[Sequence[int]]],
    services: RewardContext,
) -> tuple[list[np.ndarray], np.ndarray]:
    """For each group the chance that i beats j, or NaN. Also every answer, for how often the first of two won.

    Each of a pair comes first once, and the two answers are averaged. Equal texts tie without being asked about.
    """
    pairs = [
        (b, i, j)
        for b, texts in enumerate(completions)
        for i, j in itertools.permutations(range(len(texts)), 2)
        if texts[i] != texts[j]
    ]
    answers = np.zeros(0, np.float32)
    if pairs:
        own = [rows[b] for b, _, _ in pairs]
        first, second = (
            function.arguments(
                own, [completions[x[0]][x[k]] for x in pairs], [ids[x[0]][x[k]] for x in pairs], [x[0] for x in pairs]
            )
            for k in (1, 2)
        )
        names = {"opponents": "completions", "opponent_ids": "completion_ids", "opponent_texts": "texts"}
        answers = function(first | {name: second[own_name] for name, own_name in names.items()}, services)
    if len(wrong := answers[(answers < 0) | (answers > 1)]):
        raise function.error(f"must return the probability that a completion beats its opponent, not {wrong[0]:g}.")
    wins = [np.full((len(texts), len(texts)), 0.5, np.float32) for texts in completions]
    for (b, i, j), answer in zip(pairs, answers, strict=True):
        wins[b][i, j] = answer
    return [(1 + (x - x.T)) / 2 for x in wins], answers


def win_rates(preference: np.ndarray) -> np.ndarray:
    """Each episode's mean chance against the others. Episodes are left out, as NaN, until no comparison is missing."""
    kept = np.arange(len(preference))
    while (missing := np.isnan(preference[np.ix_(kept, kept)]).sum(1)).any():
        kept = np.delete(kept, np.argmax(missing))
    rates = np.full(len(preference), np.nan, np.float32)
    wins = preference[np.ix_(kept, kept)].sum(1, dtype=np.float64) - 0.5
    rates[kept] = wins / (len(kept) - 1) if len(kept) > 1 else 0.5
    return rates
