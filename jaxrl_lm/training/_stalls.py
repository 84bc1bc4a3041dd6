"""Stops a run that cannot learn, and words the likely cause."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm.errors import UserError, say
from jaxrl_lm.hosts import on_leader
from jaxrl_lm.training._binding import OLD, Arrays, array_name, array_names, by_role
from jaxrl_lm.training._rollouts import TrainBatch
from jaxrl_lm.training._step import Purpose, Trainer
from jaxrl_lm.training._workdir import RunFolder, read_records

_Record = Mapping[str, Any]  # What a step logs.

_MAX_IDLE_STEPS = 5  # So many in a row without an update stop a run.
_ROUNDING = 1e-6  # Of the summed derivatives of a loss by its readouts, which are of the order of 1.
# For each readout, what stands in for it under the starting weights, given the sampler's log-probabilities.
_AT_START: dict[str, Callable[[jax.Array], jax.Array]] = {
    "logp": lambda logp: logp,
    "entropy": jnp.negative,
    **dict.fromkeys(("log_partition", "value", "value_after", "value_ahead"), jnp.zeros_like),
}


class StallDetector:
    """Stops a run that cannot learn: its updates are skipped step after step, or it has never had a gradient.

    The run goes on after step `done`. All that this knows is in the log, so it holds across a resume.
    """

    def __init__(self, trainer: Trainer, folder: RunFolder, done: int) -> None:
        self._learner, self._setup = trainer.learners[""], trainer.setup

        def read_log() -> tuple[list[_Record], list[_Record] | None]:
            records: list[_Record] = [x for x in read_records(folder.metrics) if x["step"] <= done]
            attempts = [x for x in records if not self._is_pause(x)]
            idle = list(itertools.takewhile(lambda x: not x["updates"], reversed(attempts[-_MAX_IDLE_STEPS:])))
            is_flat = len(records) == done and all(map(self._shows_no_gradient, records))
            return idle[::-1], records if is_flat else None

        # The latest steps without an update; and all steps so far, or None once one has had a gradient.
        self._idle, self._flat = on_leader(read_log)

    def observe(self, record: _Record, batch: TrainBatch) -> dict[str, Any]:
        """Takes in a step, and returns its record, with `no_gradient` if the run has had none so far."""
        if not self._is_pause(record):
            self._idle = [] if record["updates"] else [*self._idle, record]
        if self._flat is not None and (
            self._shows_no_gradient(record) or self._lacks_signal(batch, record["step"] - 1)
        ):
            self._flat.append(record)
            return {**record, "no_gradient": 1}
        self._flat = None
        return dict(record)

    def check(self, record: _Record | None = None) -> None:
        """Raises if the run has stalled. Otherwise it reports an update that the step of `record` skipped."""
        if len(self._idle) >= min(_MAX_IDLE_STEPS, self._setup.steps):
            step = self._idle[-1]["step"]
            cause, hint = _why_skipped(self._idle[-1])
            raise UserError(f"Stopped at step {step}: step after step, {cause}. The weights were not harmed. {hint}")
        if record and not self._is_pause(record) and (record["skipped_updates"] or not record["updates"]):
            say(f"Step {record['step']}: an update was skipped, because {_why_skipped(record)[0]}.")
        if self._flat and 0 < self._setup.config.no_gradient_steps <= len(self._flat):
            raise UserError(
                f"Stopped at step {len(self._flat)}: no step has had a gradient. {self._why_flat(self._flat)} "
                "To wait longer for a first signal, raise no_gradient_steps."
            )

    def finish(self) -> None:
        """Warns at the end of a run that has never had a gradient."""
        self.check()
        if self._flat:
            say(f"No step of this run had a gradient, so it has learnt nothing. {self._why_flat(self._flat)}")

    def _is_pause(self, record: _Record) -> bool:
        """Whether a step had nothing to train on by design: of the user's program, or of the streams' schedules."""
        has_tried = record["updates"] or record["skipped_updates"]
        return self._setup.has_program and not (has_tried or record.get("missing_rewards"))

    def _shows_no_gradient(self, record: _Record) -> bool:
        norms = [record.get(name, 0) for name in array_names(self._setup.streams.trained, ["grad_norm"])]
        return not record["updates"] or "no_gradient" in record or all(x == 0 for x in norms)

    def _lacks_signal(self, batch: TrainBatch, step: int) -> bool:
        """Whether the batch would give no gradient if the policy were exactly the reference, and all values 0.

        Until the first learning signal, the policy is that but for rounding. Adam scales rounding up to real steps,
        and a KL term then has a real gradient, so the gradient's norm cannot tell. A program's episodes need not be
        samples of the policy, so of those nothing can be told.
        """
        if self._setup.has_program:
            return False
        arrays, learner = batch.streams[""].arrays, self._learner
        if "sampler_logp" not in arrays or not self._start_is_known() or ranks_episodes(arrays):
            return False
        memory = self._setup.method.first_memory()
        if memory and np.any(arrays.get("reward", 0)):  # A stage may compare these rewards with earlier ones.
            return False
        inputs = learner.place(arrays | {"step": np.int32(step)}) | {"key": learner.key(Purpose.STAGES, step)}
        return float(self._slope_at_start(inputs, learner.place(memory))) <= _ROUNDING

    def _start_is_known(self) -> bool:
        """Whether all roles that training reads began as the policy did, and `_AT_START` has what is read of them."""
        setup, method = self._setup, self._setup.method
        return not method.vocabulary and all(
            (role == OLD or setup.roles[role].path == setup.config.model.path) and _AT_START.keys() >= set(readouts)
            for role, readouts in by_role(method.names_for_training, method.roles).items()
        )

    @functools.cached_property
    def _slope_at_start(self) -> Callable[[Arrays, Any], jax.Array]:
        """A jitted function that sums the absolute derivatives of the loss by its readouts, at `_AT_START`."""
        method = self._setup.method

        def slope_at_start(arrays: Arrays, memory: Any) -> jax.Array:
            readouts = {
                array_name(role, name): _AT_START[name](arrays["sampler_logp"])
                for role, names in by_role(method.names_for_training, method.roles).items()
                for name in names
            }
            staged, _ = method.run_stages(arrays | readouts, memory)
            live = [array_name(role, name) for role, names in method.trained_readouts.items() for name in names]
            slopes = jax.grad(lambda x: method.loss_terms(staged | x)["loss"])({name: readouts[name] for name in live})
            return jnp.stack([jnp.abs(x).sum() for x in slopes.values()]).sum()

        return jax.jit(slope_at_start)

    def _why_flat(self, records: Sequence[_Record]) -> str:
        """Words the likely causes of steps without a gradient."""
        attempts = [x for x in records if not self._is_pause(x)]
        if not attempts:
            return "rollout.fn returned no episode for a stream that was due and had a weight."
        config = self._setup.config
        rewards = _logged(records, "reward")
        cut_off = _logged(records, "cut_turn_share") or _logged(records, "cut_off")  # A turn is a sample.
        causes = []
        if config.source != "data" and cut_off and np.mean(cut_off) > 0.9:
            causes.append(
                f"{'Every' if min(cut_off) == 1 else 'Nearly every'} sample was cut off before its end: raise "
                f"max_new_tokens, which is {config.max_new_tokens}, or check the chat template and stop_ids."
            )
        if len(set(rewards)) == 1:
            causes.append(f"Every reward was {rewards[0]:g}: try the reward on the samples in the run's report.")
        elif rewards and min(_logged(records, "no_variance"), default=1) == 1:
            causes.append("No group's rewards varied: use prompts that the model solves sometimes, or larger groups.")
        if not any(x["updates"] for x in records):
            cause, hint = _why_skipped(attempts[-1])
            causes.append(f"No update was made, because {cause}. {hint}")
        return " ".join(causes) or "The loss is flat: look for a weight of 0, a stop_gradient, or data with only ties."


def _logged(records: Sequence[_Record], name: str) -> list[float]:
    return [x[name] for x in records if x.get(name) is not None and np.isfinite(x[name])]


def ranks_episodes(arrays: Arrays) -> bool:
    """Whether the rewards, or else the preferences, tell any two episodes of a group apart."""
    if "reward" not in arrays:
        return "preference" not in arrays or bool(np.any(arrays["preference"] != 0.5))
    totals, real = np.sum(arrays["reward"], -1), np.any(arrays["mask"], -1)
    return bool(np.any(np.where(real, totals, -np.inf).max(-1) > np.where(real, totals, np.inf).min(-1)))


def _why_skipped(record: _Record) -> tuple[str, str]:
    """Returns the cause of a skipped update, and what to do about it."""
    if record["skipped_updates"]:
        hint = "Look for a division by zero or an overflow in the loss; filler episodes have an all-false mask."
        return "the loss or its gradient was not finite", hint
    if record.get("kept_share") == 0:
        return "selection.keep kept no group", "Use prompts that the model solves sometimes, or larger groups."
    if record.get("dropped_rows"):
        return "the rows that were drawn were dropped", "Raise max_length, or set data.stream=false."
    hint = "Make the reward function return numbers rather than None, or see that the judge gives its verdicts."
    return "no group had enough rewards", hint
