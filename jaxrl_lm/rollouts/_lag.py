"""The built-in program of `rollout.max_lag`: it spreads the sampling of each batch over several steps.

A batch is begun `max_lag` steps before it is due. In each of those steps its unfinished samples get a budget of tokens,
and in the step in which it is due they are finished. So a step trains on the rows that it would have without lag,
however long their episodes are. The budget follows from earlier lengths, and never from slots, hosts or timing.
"""

import asyncio
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_lm.rollouts._episode import Episode, Group
from jaxrl_lm.rollouts._lm import LM
from jaxrl_lm.rollouts._row import Row

# Keys of `state`. A ticket names a group by the step in which it is due, and its place in that batch.
_ROWS = "lag.rows"  # By ticket.
_SAMPLES = "lag.samples"  # By ticket. Only the job of that ticket touches them.
_LONGEST = "lag.longest"  # The length of the longest episode of each recent batch.
_STEP = "lag.step"  # The latest step that has begun a batch.
_TICKET = "lag.ticket"  # The column in which a job gets its ticket.
_RECENT = 16  # Batches.


class _Samples(NamedTuple):
    """The actions of a group so far, end to end."""

    tokens: np.ndarray
    logp: np.ndarray
    counts: np.ndarray  # [G, max_lag + 1] how many actions each episode gained in each step


async def lagged(
    rows: list[Row],
    lm: LM,
    step: int,
    state: dict[Any, Any],
    *,
    program: Any,
    advance: Any,
    max_lag: int,
    size: int,
    total: int,
) -> list[Group]:
    """Begins the samples of `rows`, goes on with earlier ones, and gives the groups begun `max_lag` steps ago.

    The first step has no such groups. It samples its own rows to the end, and takes the next batches from the data.

    Args:
      program: makes a whole group at once.
      advance: the program `advanced`.
      max_lag: how many steps ahead a batch is begun.
      size: how many rows a batch has.
      total: how many rows an epoch has. Its last batch may be short.
    """
    if state.get(_STEP) == step:  # `selection.keep` wants further groups for this step.
        return await lm.run(program, rows)
    is_first, waiting = _STEP not in state, state.setdefault(_ROWS, {})
    batches = await _next_batches(lm, len(rows), max_lag, size, total) if is_first else {max_lag: rows}
    for ahead, batch in batches.items():
        waiting.update({(step + ahead, place): row for place, row in enumerate(batch)})
    jobs = {ticket: waiting[ticket].replace(**{_TICKET: ticket}) for ticket in sorted(waiting)}
    due = [ticket for ticket in jobs if ticket[0] == step]

    longest = list(state.get(_LONGEST, ()))
    budget = token_budget(longest, max_lag) if longest else lm.max_new_tokens
    later = [row for ticket, row in jobs.items() if ticket[0] > step]
    carrying = asyncio.ensure_future(lm.using(max_new_tokens=budget).run(advance, later))
    groups = await (lm.run(program, rows) if is_first else lm.run(advance, [jobs[ticket] for ticket in due]))
    await carrying

    for ticket in due:
        del waiting[ticket]
    state[_LONGEST] = [*longest, max(len(x.token_ids) for group in groups for x in group)][-_RECENT:]
    state[_STEP] = step
    lm.count("token_budget", budget)
    return groups


def token_budget(longest: Sequence[int], max_lag: int) -> int:
    """How many tokens a sample gets in each step before it is due, given the longest episodes of earlier batches.

    If all samples decode at once, a step with the budget c takes as long as `max(c, L - max_lag c)` tokens, where L is
    the longest episode of the batch that is due. The mean of that is least if `(max_lag + 1) c` is the quantile
    `max_lag / (max_lag + 1)` of L.
    """
    steps = max_lag + 1
    return math.ceil(sorted(longest)[len(longest) * max_lag // steps] / steps)


async def _next_batches(lm: LM, taken: int, count: int, size: int, total: int) -> dict[int, list[Row]]:
    """The `count` batches that follow the first `taken` rows of the data, numbered from 1."""
    batches = {}
    for number in range(1, count + 1):
        batches[number] = await lm.next_rows(min(size, total - taken % total))
        taken += len(batches[number])
    return batches


async def advance_group(
    row: Row, lm: LM, step: int, state: dict[Any, Any], *, max_lag: int, limit: int
) -> list[Episode]:
    """Samples up to `lm.max_new_tokens` more of each episode of the group whose ticket `row` carries.

    Args:
      max_lag: how many steps ahead a batch is begun.
      limit: the most actions that an episode can have.

    Returns:
      If the group is due, its scored episodes. Their array `lag` says how many steps ago each action was drawn.
    """

    async def continued(episode: Episode) -> Episode:
        room = min(lm.max_new_tokens, limit - len(episode.token_ids), lm.max_length - len(episode.context_ids))
        return (await lm.sample(episode, n=1, max_new_tokens=room))[0] if room else episode

    ticket, stored = row[_TICKET], state.setdefault(_SAMPLES, {})
    if ticket in stored:
        row, samples = state[_ROWS][ticket], _Samples(*stored[ticket])
        episodes, counts = _as_episodes(samples, row, lm), samples.counts.copy()
        unfinished = [g for g, x in enumerate(episodes) if not x.terminated]
        for g, x in zip(unfinished, await asyncio.gather(*(continued(episodes[g]) for g in unfinished)), strict=True):
            episodes[g] = x
    else:
        episodes, counts = await lm.sample(row.prompt), np.zeros((lm.group_size, max_lag + 1), np.int32)
    ahead = ticket[0] - step
    counts[:, max_lag - ahead] = [len(x.token_ids) for x in episodes] - counts.sum(-1)

    if ahead:
        tokens = np.concatenate([x.token_ids for x in episodes], dtype=np.int32)
        stored[ticket] = tokens, np.concatenate([x.sampler_logp for x in episodes], dtype=np.float32), counts
        return []
    del stored[ticket]
    lags = (np.repeat(np.arange(max_lag, -1, -1), own) for own in counts)
    return await lm.score([x.replace(lag=lag) for x, lag in zip(episodes, lags, strict=True)])


def _as_episodes(samples: _Samples, row: Row, lm: LM) -> list[Episode]:
    root, ends = lm.episode(row.prompt, row=row), np.cumsum(samples.counts.sum(-1))[:-1]
    pairs = zip(np.split(samples.tokens, ends), np.split(samples.logp, ends), strict=True)
    return [lm.episode(root, tokens.tolist()).replace(sampler_logp=logp) for tokens, logp in pairs]
