"""The built-in programs that play an environment."""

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
from jaxrl_lm.models import Messages
from jaxrl_lm.rollouts._episode import Episode, Group
from jaxrl_lm.rollouts._lm import LM
from jaxrl_lm.rollouts._row import Row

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
