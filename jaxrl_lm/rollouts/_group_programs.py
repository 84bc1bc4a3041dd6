"""The built-in programs that make groups, and those that add to another program's groups."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxrl_lm.data import template_kwargs
from jaxrl_lm.envs import (
    EnvFactory,
    EnvWorker,
    History,
    Renderer,
    ResetArgs,
    ResetResult,
    StepResult,
    as_messages,
    open_workers,
    reset_args,
)
from jaxrl_lm.errors import UserError
from jaxrl_lm.mdp import GREEDY, MISMATCHED, MIXTURE, REFERENCE
from jaxrl_lm.models import Messages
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


T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class EnvSettings:
    """An environment, and the rules by which it is played."""

    maker: EnvFactory
    max_turns: int
    history: int | None = None
    chat: bool = True
    bootstraps: bool = False  # Whether an episode that is cut off needs the context of a further turn.


class Turn(NamedTuple):
    action: list[int]
    text: str  # As the environment got it.
    outcome: StepResult


class PlayedEpisode(NamedTuple):
    episode: Episode
    turns: list[Turn]


async def in_environment(row: Row, lm: LM, held_out: bool, *, game: EnvSettings) -> Group:
    """A group of episodes of the row's problem. Each turn's reward lies on its last action."""
    return Group(x.episode for x in await play_group(row, lm, game, held_out))


async def branched(row: Row, lm: LM, held_out: bool, rng: np.random.Generator, *, game: EnvSettings) -> Group:
    """REFUEL: a group that repeats another episode's actions up to a turn, which is drawn uniformly from that one's.

    `branch_weight` is the importance weight under which each turn counts as one in `max_turns`, however long its
    episode.
    """
    [scout] = await play_group(row, lm.using(n=1, log=False), game, held_out)
    turn = int(rng.integers(len(scout.turns)))
    shared = [x.action for x in scout.turns[:turn]]
    shared_logp = scout.episode.sampler_logp[: sum(map(len, shared))]
    episodes = []
    for played in await play_group(row, lm, game, held_out, shared):
        logp = played.episode.sampler_logp  # An environment that does not repeat itself may end before the branch.
        episodes.append(played.episode.replace(sampler_logp=shared_logp[: len(logp)] + logp[len(shared_logp) :]))
    return Group(episodes, branch_turn=turn, branch_weight=len(scout.turns) / game.max_turns)


async def with_fresh_seed(row: Row, lm: LM, rng: np.random.Generator, *, program: Any, seeds: range) -> list[Group]:
    """Runs `program` on the row with one of `seeds`, unless the row has a `seed` of its own."""
    if row.get("seed") is None:
        row = row.replace(seed=seeds[rng.integers(len(seeds))])
    return await lm.run(program, row)


async def play_group(
    row: Row, lm: LM, game: EnvSettings, held_out: bool, shared: Sequence[list[int]] = ()
) -> list[PlayedEpisode]:
    """Plays the row's problem `lm.group_size` times, side by side. The episodes begin with the turns in `shared`."""
    problem = reset_args(row, held_out)
    async with open_workers(game.maker, problem, lm.group_size, lm.abort) as envs:
        openings = await _gather(env.reset() for env in envs)
        with _playing(envs[0]):
            writer = _make_writer(problem, openings, lm, game.chat)
        return await _gather(_play(env, lm, game, writer, shared) for env in envs)


def _make_writer(problem: ResetArgs, openings: Sequence[ResetResult], lm: LM, chat: bool) -> Renderer:
    """The writer that a group shares. Refuses first observations that cannot be played."""
    if any(x != openings[0] for x in openings):
        raise UserError("reset gave different first observations for one seed. Draw from random.Random(seed) alone")
    writer = Renderer(lm.tokenizer.with_template_inputs(kwargs=template_kwargs(problem.options)), openings[0], chat)
    writer.check_calls_are_readable()
    length, room = len(writer.opening()), lm.max_length - lm.max_new_tokens
    if length > room:
        raise UserError(
            f"its first observation has {length} tokens, but max_length less max_new_tokens leaves {room}. "
            "Raise max_length"
        )
    return writer


async def _play(
    env: EnvWorker, lm: LM, game: EnvSettings, writer: Renderer, shared: Sequence[list[int]]
) -> PlayedEpisode:
    """Plays one episode."""
    history, context = History(writer, game.history), np.array(writer.opening())
    so_far: Episode | list[int] = writer.opening()
    turns: list[Turn] = []
    while True:
        if len(turns) < len(shared):
            episode = lm.episode(so_far, shared[len(turns)])
        else:
            [episode] = await lm.sample(so_far, n=1)
        action = episode._context[len(context) :].tolist()
        text = writer.read(context, action, lm.stop_ids)
        is_last = len(turns) + 1 == game.max_turns
        outcome = await env.step(text, is_last)
        turns.append(Turn(action, str(text), outcome))
        if outcome.terminated or outcome.truncated or is_last:
            break
        with _playing(env):
            answered = episode.observe(history.add(action, str(text), outcome.observation))
            so_far = _within(answered, history, lm.max_length - lm.max_new_tokens)
        context = so_far._context

    _log_episode(lm, turns, history.forgot)
    if not outcome.terminated:  # Its value is read after the last observation, if that fits or a method needs it.
        with _playing(env):
            answered = episode.observe(history.add(action, str(text), outcome.observation))
            if game.bootstraps:
                episode = _within(answered, history, lm.max_length)
            elif len(answered._context) <= lm.max_length:
                episode = answered
    return PlayedEpisode(_with_outcomes(episode.replace(prompt=writer.prompt), turns), turns)


def _log_episode(lm: LM, turns: Sequence[Turn], forgot: bool) -> None:
    lm.log("turns", len(turns))
    lm.log("forgetful_share", forgot)
    for turn in turns:
        lm.log("cut_turn_share", turn.action[-1] not in lm.stop_ids)
    for name, value in turns[-1].outcome.numbers.items():
        lm.log(f"env_{name}", value)


def _with_outcomes(episode: Episode, turns: Sequence[Turn]) -> Episode:
    """The episode with its rewards, and with the messages that judges read."""
    rewards = np.zeros(episode._length)
    rewards[np.cumsum([len(x.action) for x in turns]) - 1] = [x.outcome.reward for x in turns]
    messages: Messages = []
    for _, text, outcome in turns:
        messages.append({"role": "assistant", "content": text})
        if outcome.observation or not outcome.terminated:
            messages += as_messages(outcome.observation)
    last = turns[-1].outcome
    calls = last.numbers.get("calls", 0.0)
    return episode.replace(reward=rewards, messages=messages, terminated=last.terminated, tool_calls=calls)


def _within(episode: Episode, history: History, room: int) -> Episode:
    """The episode with the context that its next turn is to see."""
    continued = episode._context
    context = history.context(continued, room)
    return episode if np.array_equal(context, continued) else episode.rewrite(context.tolist())


async def _gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """`asyncio.gather`, but a failure cancels the others."""
    tasks = [asyncio.create_task(x) for x in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@contextlib.contextmanager
def _playing(env: EnvWorker) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise env.error(f"cannot be played: {error}.") from error
