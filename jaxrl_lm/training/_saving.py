"""When a run saves: every so many steps, every so many minutes, and before it stops for any reason."""

import time

import jax

from jaxrl_lm.errors import is_disk_full, say, summarize
from jaxrl_lm.hosts import is_known_to_all, on_leader
from jaxrl_lm.models import pinned_commits
from jaxrl_lm.training._checkpoints import Checkpoints
from jaxrl_lm.training._folder import RunFolder
from jaxrl_lm.training._logs import Logs
from jaxrl_lm.training._step import State, Trainer


class Saver:
    """Saves the states of a run that goes on after step `done`. All hosts call it together."""

    def __init__(self, trainer: Trainer, folder: RunFolder, checkpoints: Checkpoints, logs: Logs, done: int) -> None:
        self._trainer, self._folder, self._checkpoints, self._logs = trainer, folder, checkpoints, logs
        self._saved_step, self._saved_time = done, time.monotonic()
        self._commits = pinned_commits()

    def save_if_due(self, state: State) -> None:
        plan = self._trainer.plan
        self._checkpoints.raise_if_failed()
        if state.step == plan.steps or state.step % plan.config.checkpoint_every == 0:
            self._save(state)
        elif on_leader(self._is_overdue):  # The hosts' clocks differ.
            self._save(state, interim=True)

    def save_and_wait(self, state: State, interim: bool = False) -> None:
        if state.step != self._saved_step:
            self._save(state, interim)
        self._checkpoints.wait()

    def save_after(self, error: BaseException, state: State) -> None:
        """Saves `state` if `error` has left that possible. A failure to do so does not hide `error`."""
        if not state.step or self._checkpoints.has_failed or is_disk_full(error) or not is_known_to_all(error):
            return
        arrays = jax.tree.leaves((state.params, state.optimizer, state.memory))
        if any(x.is_deleted() for x in arrays):  # An update had taken their memory.
            if state.step != self._saved_step:
                say(f"The failure came in mid-update, so the steps after {self._saved_step} cannot be saved.")
            return
        try:
            self.save_and_wait(state, interim=True)
        except Exception as failure:
            say(f"Step {state.step} could not be saved ({summarize(failure)}).")
        else:
            say(f"Step {state.step} is saved, and the same command goes on from there.")

    def _is_overdue(self) -> bool:
        seconds = 60 * self._trainer.plan.config.checkpoint_minutes
        return bool(0 < seconds <= time.monotonic() - self._saved_time)

    def _save(self, state: State, interim: bool = False) -> None:
        on_leader(self._flush)
        self._checkpoints.save(self._trainer.without_bases(state), interim=interim)
        self._saved_step, self._saved_time = state.step, time.monotonic()

    def _flush(self) -> None:
        self._logs.flush()
        if self._commits != pinned_commits():  # A reward function has loaded a model from the hub.
            self._commits = pinned_commits()
            self._folder.write_record(self._folder.record() | {"revisions": self._commits})
