"""Plays episodes in an environment."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.api._arguments import advising_on_memory, check, on_all_hosts
from jaxrl_lm.api._decoding import DecodingOptions
from jaxrl_lm.api._loading import ModelLike, as_model
from jaxrl_lm.api._trials import Runner, as_row
from jaxrl_lm.config import COUNT, FLAG, POSITIVE, function_name, load_function
from jaxrl_lm.data import read_table
from jaxrl_lm.envs import EnvFactory
from jaxrl_lm.rollouts import LM, EnvSettings, PlayedEpisode, Row, as_trajectories, play_group


@on_all_hosts
@advising_on_memory
def play(
    env: str | Callable[[], Any],
    model: ModelLike,
    problems: int | str | os.PathLike[str] | Sequence[Mapping[str, Any]] = 16,
    *,
    samples: int = 1,
    max_turns: int = 10,
    max_new_tokens: int = 64,
    max_length: int | None = None,
    history: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_ids: Sequence[int] | None = None,
    chat: bool = True,
    seed: int = 0,
    batch_size: int = 16,
    timeout: float | None = 60.0,
    guide: Callable[..., Any] | None = None,
    critic: Any = None,
) -> list[dict[str, Any]]:
    """Lets a model play held-out problems of an environment. What is not described here is as in `generate`.

    Args:
      env: a class or factory that takes no arguments, or its `FILE.py:NAME` or `module:NAME`.
      model: a folder or hub name, which runs in float32 on a CPU and else in bfloat16, or a loaded model.
      problems: how many; or rows, or their path, which become the `options` of `reset`. A problem's seed is its row's
        `seed`, or else its place from 0.
      samples: how many episodes each problem gets.
      max_turns: where an episode is cut off.
      max_new_tokens: where a turn is cut off.
      max_length: the limit on a context with its turn, beyond which the oldest turns are left out; by default the
        model's, up to 1024.
      history: how many of the latest turns the model sees; by default all.
      chat: use the model's chat template, if it has one.
      batch_size: how many problems are played at once. It changes at most the rounding of `logp`.
      timeout: the seconds that one call of an environment may take.

    Returns:
      For each problem, `prompt`, `prompt_ids` and, per sample: `messages` after the prompt, `responses` and `rewards`
      by turn, `returns` (their sum), `token_ids` after the prompt, `turns` (each token's, or -1 for an observation),
      `rewrites` (each place in `token_ids` at which the context was rebuilt, with that context),
      the actions' `logp`, `terminated`, and the last step's `info`.
    """
    shared = samples, max_new_tokens, temperature, top_k, top_p, stop_ids, seed, batch_size
    decoding = DecodingOptions(*shared, guide=guide, critic=critic, max_length=max_length)
    decoding.check([])
    check(COUNT, max_turns=max_turns, history=history)
    check(POSITIVE, timeout=timeout)
    check(FLAG, chat=chat)
    if isinstance(problems, int):
        check(COUNT, problems=problems)
        problems = [{"seed": i} for i in range(problems)]
    rows = [as_row(row) for row in read_table(problems, "problems", needs_prompt=False).rows]
    game = EnvSettings(EnvFactory(load_function(env, "env"), function_name(env), timeout), max_turns, history, chat)
    runner = Runner(as_model(model), decoding)

    async def draw(row: Row, lm: LM) -> dict[str, Any]:
        return _as_record(await play_group(row, lm, game, held_out=True))

    return runner.run(rows, runner.game_length(), draw)


def _as_record(group: Sequence[PlayedEpisode]) -> dict[str, Any]:
    episodes = [x.episode for x in group]
    trajectories = as_trajectories(episodes).trajectories
    rewards = [[turn.outcome.reward for turn in x.turns] for x in group]
    return {
        "prompt": episodes[0].prompt,
        "messages": [x.messages for x in episodes],
        "responses": [[turn.text for turn in x.turns] for x in group],
        "rewards": rewards,
        "returns": list(map(sum, rewards)),
        "prompt_ids": episodes[0].prompt_ids,
        "token_ids": [np.asarray(x.tokens).tolist() for x in trajectories],
        "turns": [np.asarray(x.turns).tolist() for x in trajectories],
        "rewrites": [[(place, np.asarray(context).tolist()) for place, context in x.rewrites] for x in trajectories],
        "logp": [x.sampler_logp for x in episodes],
        "terminated": [x.terminated for x in episodes],
        "info": [x.turns[-1].outcome.info for x in group],
    }
