"""Runs a model on many rows, for `play` and `evaluate`, and measures the samples of an evaluation."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxrl_lm import data
from jaxrl_lm.api._decoding import BATCH_SIZE, DecodingOptions, Rate
from jaxrl_lm.api._raters import as_list, load_critics
from jaxrl_lm.api._summary import Sample
from jaxrl_lm.data import Example
from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import own_share
from jaxrl_lm.judges import Grader, Response
from jaxrl_lm.rollouts import (
    LM,
    EnvSettings,
    Episode,
    Program,
    RolloutInputs,
    RolloutSettings,
    Row,
    SampleDefaults,
    as_trajectories,
    play_group,
    run_programs,
)
from jaxrl_lm.runtime import Model, Trajectory, check_context, check_stop_ids, longest_path, round_up
from jaxrl_lm.training import POLICY

_REFERENCE = "ref"
_GAME_LENGTH = 1024  # The default `max_length` in an environment.

Drawn: TypeAlias = list[tuple[Episode, Sample]]  # A row's episodes, each with what is known of it so far.
Stage: TypeAlias = Callable[..., Awaitable[Any]]


@dataclasses.dataclass(frozen=True)
class Runner:
    """The models and settings with which rows are run."""

    model: Model
    decoding: DecodingOptions
    grader: Grader | None = None
    reference: Model | None = None

    def run(self, rows: Sequence[Row], max_length: int, draw: Stage, measure: Stage | None = None) -> list[Any]:
        """For each row, the result of `draw(row, lm)`, or of `measure(row, lm, result)` after it.

        At most `batch_size` rows are in each of the two at once, and a row starts as soon as another has left.
        """
        decoding = self.decoding
        size = decoding.prompts_at_once(self.model, len(rows))
        drawing, measuring = asyncio.Semaphore(size), asyncio.Semaphore(decoding.batch_size or BATCH_SIZE)
        progress = tqdm(total=len(own_share(len(rows))), unit="row", delay=5, leave=False, disable=None)

        async def trial(row: Row, lm: LM) -> Any:
            async with drawing:
                result = await draw(row, lm)
            if measure:
                async with measuring:
                    result = await measure(row, lm, result)
            progress.update()
            return result

        settings = RolloutSettings(
            max_length=max_length,
            sequences=min(size, len(rows)) * decoding.samples,
            stop_ids=check_stop_ids(self.model, decoding.stop_ids),
            temperature=decoding.temperature or 1.0,
            seed=decoding.seed,
        )
        with progress:
            return run_programs(Program(trial), rows, settings, self._inputs(max_length), check=lambda x: x).results

    def _inputs(self, max_length: int) -> RolloutInputs:
        decoding, models = self.decoding, {POLICY: self.model}
        if self.reference:  # It reads the policy's tokens.
            models[_REFERENCE] = dataclasses.replace(self.reference, tokenizer=self.model.tokenizer)
        defaults = SampleDefaults(
            n=decoding.samples,
            temperature=decoding.temperature,
            max_new_tokens=decoding.max_new_tokens,
            top_k=decoding.top_k,
            top_p=decoding.top_p,
            guide=decoding.guide,
            critic=tuple(load_critics(as_list(decoding.critic), self.model, max_length)),
            log=False,
        )
        grader = self.grader if self.grader and self.grader.functions else None
        return RolloutInputs(models, jax.random.key(decoding.seed), defaults, grader, held_out=True)

    def game_length(self) -> int:
        """The limit on a context with its turn."""
        max_new_tokens = self.decoding.max_new_tokens
        max_length = check_context(self.model, self.decoding.max_length, default=_GAME_LENGTH)
        if max_new_tokens >= max_length:
            raise UserError(f"max_new_tokens={max_new_tokens} leaves no room for a prompt in max_length={max_length}.")
        return max_length

    def respond(self, table: data.Table, rate: Rate | None) -> list[list[Sample]]:
        """The measured responses to each prompt."""
        examples = self.decoding.encode(table, self.model)
        longest = max(len(x.group.prompt) for x in examples)
        max_length = round_up(longest, 16) + self.decoding.max_new_tokens
        max_length = min(max_length, self.model.decoder.config.context_length)
        if self.decoding.search or self.decoding.guide:
            return self._search(examples, max_length, rate)

        async def draw(row: Row, lm: LM) -> Drawn:
            return [(x, {"response": x.text}) for x in await lm.sample(row.prompt)]

        return self.run([as_row(x.row, x.group.prompt) for x in examples], max_length, draw, self._measure)

    def _search(self, examples: Sequence[Example], max_length: int, rate: Rate | None) -> list[list[Sample]]:
        """Each sample of a search is the best of a search of its own, so that all are independent."""
        repeats = self.decoding.samples if self.decoding.search else 1
        decoding = dataclasses.replace(self.decoding, samples=self.decoding.samples // repeats)
        measurer = dataclasses.replace(self, decoding=dataclasses.replace(self.decoding, critic=None))
        found: dict[int, list[Sequence[int]]] = {}  # By the number of the row.

        async def draw(row: Row, lm: LM) -> Drawn:
            episodes = [lm.episode(row.prompt, list(tokens)) for tokens in found.pop(row.number)]
            return [(x, {"response": x.text}) for x in episodes]

        samples = []
        for number, (chunk, by_example, _) in enumerate(decoding.batches(self.model, examples, rate, repeats), 1):
            for example, responses in zip(chunk, by_example, strict=True):
                found.setdefault(example.row.number, []).extend(x.tokens.tolist() for x in responses)
            if number % repeats == 0:
                samples += measurer.run([as_row(x.row, x.group.prompt) for x in chunk], max_length, draw, self._measure)
        return samples

    def explore(self, table: data.Table, game: EnvSettings) -> list[list[Sample]]:
        """The measured episodes of each problem. `response` is the messages after the first observation."""

        async def draw(row: Row, lm: LM) -> Drawn:
            drawn: Drawn = []
            for episode, turns in await play_group(row, lm, game, held_out=True):
                reward = sum(turn.outcome.reward for turn in turns)
                sample = {"response": episode.messages, "reward": reward, "turns": len(turns)}
                sample |= {f"env_{name}": x for name, x in turns[-1].outcome.numbers.items()}
                drawn.append((episode, sample))
            return drawn

        # Each episode has an instance of the environment, so the devices' memory is not the only limit.
        decoding = dataclasses.replace(self.decoding, batch_size=self.decoding.batch_size or BATCH_SIZE)
        runner = dataclasses.replace(self, decoding=decoding)
        return runner.run([as_row(x) for x in table.rows], self.game_length(), draw, self._measure)

    async def _measure(self, row: Row, lm: LM, drawn: Drawn) -> list[Sample]:
        episodes = await lm.score([episode for episode, _ in drawn])
        samples = []
        for g, (episode, (_, known)) in enumerate(zip(episodes, drawn, strict=True)):
            [trajectory] = as_trajectories([episode]).trajectories
            sample = {"row": row.number, "sample": g, "prompt": episode.prompt, **known}
            sample |= {"length": len(episode.token_ids), "terminated": episode.terminated}
            sample |= {"token_ids": np.asarray(trajectory.tokens).tolist()}
            samples.append(sample | self._verdict(episode, known.get("reward", 0)))
        if self.reference:
            decoding = self.decoding
            is_plain = decoding.temperature and not (decoding.truncates or decoding.search or decoding.guide)
            name = "kl" if is_plain else "log_ratio"  # Only on plain samples is its mean the KL.
            for sample, ratio in zip(samples, await _log_ratios(lm, episodes, self.reference), strict=True):
                sample[name] = ratio
        return samples

    def _verdict(self, episode: Episode, own_reward: float) -> Sample:
        """What the judges said. Their reward is added to an environment's, as in training."""
        if self.grader is None:
            return {}
        scores = {"reward": own_reward + (episode.reward or 0)} if self.grader.gives_rewards else {}
        scores |= {f"reward/{name}": x for name, x in episode.reward_terms.items()}
        verdict: Sample = {name: None if np.isnan(x) else x for name, x in scores.items()}
        if self.grader.answer:
            verdict["answer"] = episode.answer
        if episode.extras:
            verdict["extras"] = episode.extras
        return verdict


def as_row(row: data.DataRow, prompt_ids: Sequence[int] = ()) -> Row:
    """A row of a table as programs get it."""
    return Row(row.number, row.number - 1, row.prompt, row.columns, tuple(prompt_ids))


async def _log_ratios(lm: LM, episodes: Sequence[Episode], reference: Model) -> list[float]:
    """For each episode, `log pi - log ref` summed over its actions."""
    longest, context = longest_path([as_trajectories(episodes)]), reference.decoder.config.context_length
    if longest > context:
        raise UserError(f"A sample has {longest} tokens, more than the reference's context. Set max_length={context}.")
    own, other = await asyncio.gather(lm.read(episodes), lm.read(episodes, role=_REFERENCE))
    return [float(np.sum(x["logp"].astype(float) - y["logp"])) for x, y in zip(own, other, strict=True)]


def rate_by(
    grader: Grader, rows: Sequence[data.DataRow], places: Sequence[int], tokens: Sequence[Sequence[int]]
) -> np.ndarray:
    """The grader's totals, as a search takes them, for responses to the rows at `places`."""
    decode = functools.partial(grader.tokenizer.decode, stop_ids=grader.stop_ids)
    groups = []
    for place, ids in zip(places, tokens, strict=True):
        trajectory = Trajectory(list(ids), [0] * len(ids), len(ids) > 0 and ids[-1] in grader.stop_ids)
        groups.append([Response(rows[place].prompt, rows[place].columns, trajectory, decode(ids))])
    totals = np.array([[verdict.total] for (verdict,) in grader.grade(groups)], np.float32)
    if np.isnan(totals).any():
        raise UserError("The reward gave None or NaN, but a search must rank every response. Give a low number.")
    return totals
