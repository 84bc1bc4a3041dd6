"""Held-out metrics, and samples with per-token credit. Nothing here changes the run."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_lm import metrics
from jaxrl_lm.config import Purpose
from jaxrl_lm.hosts import fetch
from jaxrl_lm.models import combine_params
from jaxrl_lm.rollouts import Group, as_trajectories, shape_of
from jaxrl_lm.runtime import Ids, Packed, TrajectoryGroup
from jaxrl_lm.training._batches import pack_in_parts
from jaxrl_lm.training._binding import POLICY, REF, Arrays, array_names
from jaxrl_lm.training._method import Method
from jaxrl_lm.training._padded import Padded
from jaxrl_lm.training._selection import grown
from jaxrl_lm.training._step import State, Trainer, joined, of_stream


class Evaluator:
    def __init__(self, trainer: Trainer, pause: Callable[[], None] = lambda: None) -> None:
        """`pause` is called before each batch that is drawn, and may raise to give up."""
        self._pause, self._learners, self._plan = pause, trainer.learners, trainer.plan
        self._measures = {method.stream: self._compile(method) for method in trainer.plan.streams}

    def _compile(self, method: Method) -> Callable[[Arrays, Mapping[str, Any]], Arrays]:
        """The stages, loss and metrics of a stream as one program."""
        config = self._plan.config
        if config.eval.temperature not in (None, config.temperature):
            # These compare with the sampler, or estimate from its samples, and would be wrong at another temperature.
            for metric in (metrics.on_policy, metrics.log_ratios, metrics.stale_samples):
                method = method.without_metric(metric)
        return jax.jit(lambda arrays, memory: method.measure(method.run_stages(arrays, memory)[0]))

    def __call__(self, state: State) -> dict[str, Any]:
        """The record of one evaluation. It always uses the same random key, so that two differ by the model alone."""
        plan, config = self._plan, self._plan.config
        key = Purpose.EVALUATION.key(config.seed, 0)
        inputs = state.params, key, state.step, state.program_state, state.memory[""], self._pause
        batches: dict[str, Padded] = {}
        values = {}
        if plan.data.held_out:
            batches, counts = plan.rollouts.evaluate(*inputs)
            measured = [of_stream(stream, self._metrics(stream, batch, state)) for stream, batch in batches.items()]
            values = joined([*measured, counts, {"rows": len(plan.data.held_out)}])
        if batches and (config.source == POLICY or plan.has_program):
            groups = batches[""].episodes
        else:
            groups = plan.rollouts.show(*inputs)
        samples = self._samples(groups[: config.eval.samples], state)
        return {"step": state.step, "metrics": values, "beta": self._beta(state), "samples": samples}

    def _beta(self, state: State) -> float:
        return self._plan.method.beta(max(state.step - 1, 0))

    def _pack(self, groups: Sequence[TrajectoryGroup], shape: tuple[int, ...]) -> list[Packed]:
        """In parts of the size that training packs, so that its programs serve."""
        size = self._plan.config.batch_size // self._plan.config.minibatches
        return pack_in_parts(self._plan, groups, (size, shape[1], shape[2]), parts=-(-len(groups) // size))

    def _metrics(self, stream: str, batch: Padded, state: State) -> dict[str, float]:
        """The readouts of all rows go to the loss and the metrics in one call, so the batch size cannot matter."""
        learner, step, mask = self._learners[stream], max(state.step - 1, 0), batch.arrays["mask"]
        if self._plan.has_program and not mask.any():
            return {}
        _, given = learner.complete(batch.arrays)
        readouts = learner.read(state.params, self._pack(batch.groups, mask.shape), learner.method.names, step)
        arrays = learner.place(given) | {name: x[: len(mask)] for name, x in readouts.items()}
        arrays |= {"step": learner.place(np.int32(step)), "key": learner.key(Purpose.EVALUATION, 1)}
        values = {name: float(x) for name, x in self._measures[stream](arrays, state.memory[stream]).items()}
        return learner.with_kl(values, batch, state.step)

    def _samples(self, groups: Sequence[Group], state: State) -> list[dict[str, Any]]:
        """For each group, its prompt, all that was sampled, and the data's own responses to its row."""
        if not groups:
            return []
        plan = self._plan
        shown = (plan.data.held_out or plan.data.train)[: plan.config.eval.samples]
        examples = {example.row.number: example for example in shown}
        rows = [examples.get(group[0].row.number) if group[0].row else None for group in groups]
        sampled = list(map(as_trajectories, groups))
        given = [example.group if example else TrajectoryGroup([0]) for example in rows]
        shape = grown(plan.rollouts.programs.shape, shape_of(groups))
        responses = list(self._responses([*sampled, *given], shape, state))

        samples = []
        for b, (group, example) in enumerate(zip(groups, rows, strict=True)):
            for response, episode in zip(responses[b], (x for x in group if x.token_ids), strict=True):
                if episode.reward is not None:
                    response["reward"] = episode.reward
                if episode.extras:
                    response["extras"] = episode.extras
            if plan.config.env.fn is not None:
                prompt: Any = "".join(plan.policy.tokenizer.pieces(sampled[b].prompt))
            else:
                prompt = example.row.prompt if example and not plan.has_program else group[0].prompt
            samples.append({"prompt": prompt, "sampled": responses[b], "given": responses[len(groups) + b]})
        return samples

    def _responses(
        self, groups: Sequence[TrajectoryGroup], shape: tuple[int, ...], state: State
    ) -> Iterator[list[dict[str, Any]]]:
        """Each group's real episodes as text pieces with their credit, which is 0 on observations."""
        plan, params = self._plan, state.params
        if REF not in params:  # The method has no reference, so the starting model stands in for a moment.
            start = dataclasses.replace(plan.roles[POLICY], whole=False).load()
            params = params | {REF: combine_params(params[POLICY], start)}
        wanted = array_names((POLICY, REF), ["logp"])
        arrays = fetch(self._learners[""].read(params, self._pack(groups, shape), wanted, 0))
        credit = self._beta(state) * (arrays["logp"] - arrays["ref_logp"])
        for group, rows in zip(groups, credit, strict=False):
            yield [
                {
                    "tokens": plan.policy.tokenizer.pieces(np.asarray(episode.tokens).tolist()),
                    "credit": _by_token(row, episode.turns),
                    "length": len(episode.actions),
                    "terminated": episode.terminated,
                }
                for episode, row in zip(group.trajectories, rows, strict=False)
                if episode.actions
            ]


def _by_token(by_action: np.ndarray, turns: Ids) -> list[float]:
    values = iter(by_action.tolist())
    return [next(values) if turn >= 0 else 0.0 for turn in turns]
