"""The built-in programs that make groups, and those that add to another program's groups."""

import asyncio
from typing import Any

import numpy as np

from jaxrl_lm.mdp import GREEDY, MISMATCHED, MIXTURE, REFERENCE
from jaxrl_lm.rollouts._episode import Episode, Group
from jaxrl_lm.rollouts._lm import LM
from jaxrl_lm.rollouts._padding import best_first
from jaxrl_lm.rollouts._row import Row
from jaxrl_lm.search import Mixture


async def sampled(row: Row, lm: LM) -> list[Episode]:
    """A group of scored samples: the program of GRPO, PPO and every other online method that names none."""
    return await lm.score(await lm.sample(row.prompt))


async def given(row: Row, lm: LM) -> Group:
    """The row's own responses in the data's order, scored if the run has a reward."""
    return Group(await lm.score(row.episodes), ordered=True)


async def unscored(row: Row, lm: LM) -> list[Episode]:
    """A group of samples, for another program to add to and score."""
    return await lm.sample(row.prompt)


async def scored(row: Row, lm: LM, *, program: Any) -> list[Group]:
    """The groups of `program`, with the configured reward added to the rewards that they have."""
    return [await lm.score(group, add=True) for group in await lm.run(program, row)]


async def with_mismatched(row: Row, lm: LM, *, program: Any) -> Group:
    """KTO: ends the group with a response that was written for another prompt."""
    [group] = await lm.run(program, row)
    other = row.other_response or group[0][:0]
    return group.replace([*best_first(group, lm.group_size), other.replace(kind=MISMATCHED, reward=0)])


async def with_auxiliary(row: Row, lm: LM, *, program: Any, auxiliary: str, mixture: float = 0.5) -> Group:
    """Ends the group with an episode that is drawn otherwise. The judge sees it together with the others.

    Args:
      program: makes episodes without scoring them.
      auxiliary: `greedy` for ReMax, a sample of the `reference` for XPO, or one of a `mixture` for Nash-MD.
      mixture: the reference's share of the logits.
    """
    choices: dict[str, tuple[int, dict[str, Any]]] = {
        "greedy": (GREEDY, {"temperature": 0.0}),
        "reference": (REFERENCE, {"role": "ref"}),
        "mixture": (MIXTURE, {"guide": Mixture(share=mixture), "critic": "ref"}),
    }
    kind, settings = choices[auxiliary]
    other_lm = lm.using(n=1, log=False, **settings)
    [own], [[other]] = await asyncio.gather(lm.run(program, row), other_lm.run(program, row))
    group = best_first(await lm.score([*own, other.replace(kind=kind)], add=True))
    added = [x for x in group if "kind" in x._arrays]
    kept = [x for x in group if "kind" not in x._arrays]
    filler = [other[:0]] * (lm.group_size - len(kept))
    return group.replace([*kept, *filler, *(added or [other[:0].replace(kind=kind)])])


async def with_reference_rewards(
    row: Row, lm: LM, *, program: Any, draw: Any, samples: int, temperature: float, known: dict[int, list[float]]
) -> list[Group]:
    """Adds `ref_rewards`: the rewards of samples of the reference, drawn once for each row.

    They depend only on the seed and the row, so a resumed run draws them again and needs no stored copy.

    Args:
      program: makes the groups.
      draw: makes and scores the reference's episodes.
      samples: how many of those there are.
      temperature: at which they are drawn.
      known: remembers their rewards by `row.id`.
    """

    async def reference_rewards() -> list[float]:
        if row.id not in known:
            reference = lm.using(role="ref", n=samples, temperature=temperature, log=False)
            [group] = await reference.run(draw, row, seed=row.id)
            known[row.id] = [x.reward if x._length else np.nan for x in best_first(group, samples)]  # type: ignore[misc]
        return known[row.id]

    drawing = asyncio.ensure_future(reference_rewards())
    groups = await lm.run(program, row)
    rewards = np.array(await drawing, np.float32)
    lm.count("missing_ref_rewards", int(np.isnan(rewards).sum()))
    return [group.replace(ref_rewards=rewards) for group in groups]


async def with_segment_values(
    row: Row, lm: LM, *, program: Any, samples: int = 4, interval: int = 5, threshold: float = 0.9
) -> list[Group]:
    """Segment Policy Optimization: adds `segment_value`, which is NaN except at each segment's first action.

    There it is the mean reward of `samples` fresh completions from that state. A segment ends once it has `interval`
    actions whose probability was below `threshold`.
    """

    def starts(episode: Episode) -> list[int]:
        uncertain = np.flatnonzero(np.exp(np.array(episode.sampler_logp, np.float32)) < threshold)
        return [t for t in (0, *(uncertain[interval - 1 :: interval] + 1).tolist()) if t < episode._length]

    async def value_of(prefix: Episode) -> float:
        room = max(lm.max_new_tokens - prefix._length, 1)
        completions = await lm.using(log=False).score(await lm.sample(prefix, n=samples, max_new_tokens=room))
        rewards = [x.reward for x in completions if not np.isnan(x.reward)]
        return float(np.mean(rewards)) if rewards else np.nan

    def with_values(episode: Episode) -> Episode:
        own = np.full(episode._length, np.nan)
        own[starts(episode)] = [values[tuple(episode[:t].context_ids)] for t in starts(episode)]
        return episode.replace(segment_value=own)

    groups = await lm.run(program, row)
    prefixes = {tuple(x[:t].context_ids): x[:t] for group in groups for x in group for t in starts(x)}
    values = dict(zip(prefixes, await asyncio.gather(*map(value_of, prefixes.values())), strict=True))
    lm.count("segment_states", len(prefixes))
    return [group.replace(map(with_values, group)) for group in groups]
