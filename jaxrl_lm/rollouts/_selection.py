"""The built-in programs that choose among prompts, groups and episodes. Each runs another program to make them."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.errors import UserError
from jaxrl_lm.rollouts._episode import Episode, Group
from jaxrl_lm.rollouts._lm import LM
from jaxrl_lm.rollouts._padding import best_first
from jaxrl_lm.rollouts._row import Row

# One of the functions under `selection`: from groups and a random generator to an array with an entry for each group.
Rule = Callable[[Sequence[Sequence[Episode]], np.random.Generator], np.ndarray]
Priority = Callable[[Sequence[Row], Mapping[str, Any], np.random.Generator], np.ndarray]


async def picked(row: Row, lm: LM, rng: np.random.Generator, *, program: Any, rule: Rule, samples: int) -> list[Group]:
    """Samples `samples` episodes, and keeps those at the indices that `rule` gives, still best first."""
    groups = [best_first(group, samples) for group in await lm.using(n=samples).run(program, row)]
    orders = [(await asyncio.to_thread(rule, [group], rng))[0] for group in groups]
    return [
        group.replace(group[g] if g < len(group) else group[0][:0] for g in sorted(order))
        for group, order in zip(groups, orders, strict=True)
    ]


async def selected(
    rows: list[Row],
    lm: LM,
    rng: np.random.Generator,
    memory: Mapping[str, Any],
    *,
    program: Any,
    size: int,
    total: int,
    priority: Priority | None = None,
    candidates: int = 1,
    keep: Rule | None = None,
    rounds: int = 10,
) -> list[Group]:
    """Curricula and dynamic sampling: samples the most urgent prompts, batch after batch, until enough groups are kept.

    Args:
      program: makes the groups.
      size: for how many rows a step wants groups.
      total: how many rows the data has.
      priority: rates prompts. One with minus infinity is never sampled.
      candidates: how many batches of prompts compete for one.
      keep: says which groups to train on. Without it there is one round.
      rounds: the most batches to sample.
    """

    async def choose(drawn: list[Row], taken: Collection[int]) -> list[Row]:
        if priority is None and not taken:
            return drawn
        wanted, seen = min(size * candidates, total - len(taken)), 0
        found: dict[int, tuple[float, Row]] = {}
        while drawn:
            ratings = priority(drawn, memory, rng) if priority else np.zeros(len(drawn))
            for row, rating in zip(drawn, ratings, strict=False):
                if rating > -np.inf and row.id not in taken:
                    found.setdefault(row.id, (rating, row))
            seen += len(drawn)
            # Two stretches of an epoch's length hold every row.
            drawn = (
                await lm.next_rows(min(wanted - len(found), size)) if len(found) < wanted and seen < 2 * total else []
            )
        if not found and not taken:
            raise UserError(
                f"{priority} rules out every prompt, so there is nothing left to train on. The last checkpoint "
                "stands: export it, or lower steps."
            )
        return [row for _, row in sorted(found.values(), key=lambda x: -x[0])[:size]]

    if keep is None:
        return await lm.run(program, await choose(rows, ()))
    kept: dict[int, list[Group]] = {}  # By row, as a row may have several.
    for number in range(rounds):
        if len(kept) >= min(size, total):
            break
        drawn = await lm.next_rows(min(size, total - len(kept))) if number else rows
        chosen = await choose(drawn, kept.keys())
        if not chosen:
            break
        groups = [best_first(group) for group in await lm.run(program, chosen)]
        lm.count("sampling_rounds")
        for group, is_kept in zip(groups, keep(groups, rng), strict=False):
            if is_kept:
                kept.setdefault(group[0].row.id if group[0].row else -1 - len(kept), []).append(group)
            lm.log("kept_share", bool(is_kept))
            for episode in own_episodes(group):
                if episode.reward is not None:
                    lm.log("sampled_reward", episode.reward)
    return [group for groups in list(kept.values())[:size] for group in groups]


def own_episodes(group: Group) -> list[Episode]:
    """Without filler and auxiliary episodes."""
    return [x for x in group if x._length and not x._is_auxiliary]
