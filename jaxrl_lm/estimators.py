"""Unbiased estimates of success from the n samples of one prompt, and a confidence interval for a mean over prompts."""

import collections
import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np
from scipy import special

__all__ = ["confidence_interval", "majority_at_k", "pass_at_k", "pass_hat_k"]


def pass_at_k(correct: Sequence[bool], k: int) -> float:
    """pass@k, the chance that at least one of k samples is correct (Chen et al., 2021, arXiv:2107.03374).

    Args:
      correct: whether each of a prompt's n samples is correct. c of them are.
      k: from 1 to n.

    Returns:
      `1 - comb(n - c, k) / comb(n, k)`.

    >>> pass_at_k([True, True, False, False, False], 2)
    0.7
    """
    subsets = _count_subsets(len(correct), k)
    return (subsets - math.comb(len(correct) - int(np.count_nonzero(correct)), k)) / subsets


def pass_hat_k(correct: Sequence[bool], k: int) -> float:
    """pass^k, the chance that all of k samples are correct (Yao et al., 2024, arXiv:2406.12045).

    Args:
      correct: whether each of a prompt's n samples is correct. c of them are.
      k: from 1 to n.

    Returns:
      `comb(c, k) / comb(n, k)`.
    """
    subsets = _count_subsets(len(correct), k)
    return math.comb(int(np.count_nonzero(correct)), k) / subsets


def majority_at_k(correct: Sequence[bool], answers: Sequence[Hashable | None], k: int) -> float:
    """maj@k, the chance that the most frequent answer of k samples is correct (Wang et al., 2022, arXiv:2203.11171).

    Args:
      correct: whether each of a prompt's n samples is correct. An answer is as correct as the mean of its samples.
      answers: each sample's answer. None does not vote.
      k: from 1 to n.

    Returns:
      The exact mean over all subsets of k samples. A tie scores the share of tied answers that are correct.
    """
    _count_subsets(len(correct), k)
    votes = collections.Counter(x for x in answers if x is not None)
    right = collections.Counter(x for x, good in zip(answers, correct, strict=True) if good and x is not None)
    counts = tuple(sorted(votes.values()))
    total = math.fsum(c / votes[x] * _win_chance(votes[x], counts, len(answers), k) for x, c in right.items())
    return min(total, 1.0)


def confidence_interval(
    values: Sequence[float], *, confidence: float = 0.95, shares: bool = False
) -> tuple[float, float]:
    """A confidence interval for the mean of independent values.

    Args:
      values: one for each prompt.
      confidence: the level of the interval, between 0 and 1.
      shares: the values lie from 0 to 1. Each end is then a quantile of the Beta distribution with the mean and
        variance of a Bayesian bootstrap of the values and one more: 0 for the lower end, 1 for the upper. On values of
        0 and 1 that is the Clopper-Pearson interval, and unlike Student's it keeps a width when no sample succeeds.

    Returns:
      The lower and the upper end. Without `shares` they are Student's `mean ± t std / sqrt(n)`, or NaN for one value.
    """
    x = np.asarray(values, float)
    tail = (1 - confidence) / 2
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, not {confidence}")
    if shares:
        if not ((x >= 0) & (x <= 1)).all():
            raise ValueError("shares must be from 0 to 1")
        return _lower_end(x, tail), 1 - _lower_end(1 - x, tail)
    if len(x) < 2:
        return math.nan, math.nan
    half = special.stdtrit(len(x) - 1, 1 - tail) * x.std(ddof=1) / math.sqrt(len(x))
    return float(x.mean() - half), float(x.mean() + half)


def _lower_end(shares: np.ndarray, tail: float) -> float:
    """The lower end of the interval for shares, with the probability `tail` below it."""
    x = np.append(shares, 0)
    if x.var() == 0:
        return 0.0
    size = x.mean() * (1 - x.mean()) * (len(x) + 1) / x.var() - 1
    return float(special.betaincinv(size * x.mean(), size * (1 - x.mean()), tail))


def _count_subsets(n: int, k: int) -> int:
    """Counts the subsets of k among n samples, and refuses a k that has none."""
    if not 1 <= k <= n:
        raise ValueError(f"k must be from 1 to the number of samples, {n}, not {k}")
    return math.comb(n, k)


@functools.lru_cache(maxsize=4096)
def _win_chance(own: int, counts: tuple[int, ...], n: int, k: int) -> float:
    """The chance that an answer which `own` of n samples give wins among k of them. `counts` has every answer's.

    Take each sample with chance k / n, and condition on having taken k. The answers' votes are then binomials, whose
    sum is a convolution. A tie with t rivals is worth 1 / (t + 1), the integral of y^t, which quadrature gives exactly.
    """

    def taken(size: int) -> np.ndarray:
        j = np.arange(size + 1)
        ways = special.gammaln(size + 1) - special.gammaln(j + 1) - special.gammaln(size - j + 1)
        return np.exp(ways + special.xlogy(j, k / n) + special.xlog1py(size - j, -k / n))

    others = list(counts)
    others.remove(own)
    total = 0.0
    for votes in range(1, min(own, k) + 1):
        rivals = [taken(x)[: votes + 1] for x in others if x >= votes]
        harmless = taken(n - own - sum(x for x in others if x >= votes))
        nodes, weights = special.roots_sh_legendre(min(len(rivals), k // votes) // 2 + 1)
        sums = np.tile(np.pad(harmless, (0, k))[: k - votes + 1], (len(nodes), 1))
        for chances in rivals:
            before, sums = sums, np.zeros_like(sums)
            for j, chance in enumerate(chances[: k - votes + 1]):
                sums[:, j:] += chance * (nodes[:, None] if j == votes else 1) * before[:, : before.shape[1] - j]
        total += taken(own)[votes] * weights @ sums[:, -1]
    return float(total / taken(n)[k])
