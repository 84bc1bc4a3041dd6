"""The one loop that runs every method."""

import contextlib
import datetime
import functools
import gc
import time
from collections.abc import Callable, Iterator

import jax
from ml_collections import ConfigDict

from jaxrl_lm.errors import UserError, import_extra, is_disk_full, say
from jaxrl_lm.hosts import agree, on_leader
from jaxrl_lm.models import pin_revisions
from jaxrl_lm.runtime import Model, cached_in
from jaxrl_lm.training._advice import while_running
from jaxrl_lm.training._checkpoints import Checkpoints, complete_steps
from jaxrl_lm.training._evaluation import Evaluator
from jaxrl_lm.training._folder import RunFolder, read_records
from jaxrl_lm.training._logs import Logs
from jaxrl_lm.training._plan import make_plan
from jaxrl_lm.training._profiling import profiled
from jaxrl_lm.training._results import save_results, set_results_aside
from jaxrl_lm.training._saving import Saver
from jaxrl_lm.training._schedule import with_schedule
from jaxrl_lm.training._signals import Signals, Stopped
from jaxrl_lm.training._stalls import Stalls
from jaxrl_lm.training._start import check_same_on_hosts, check_same_run, start, stored_run
from jaxrl_lm.training._step import State, Trainer
from jaxrl_lm.training._throughput import rates

_MANY_EPISODES = 1024  # In a step. From here on, their objects often set off a full garbage collection.


def run(config: ConfigDict, folder: RunFolder, write_report: Callable[[], object]) -> dict[str, Model]:
    """Trains from the folder's last checkpoint, or from the start, and returns the policy and each trained role."""
    if config.logging.wandb_project:
        import_extra("wandb")
    stored, today = on_leader(lambda: (stored_run(folder), datetime.date.today().isoformat()))
    if stored and config.data.stream is None:  # The choice that the run made stands.
        config.data.stream = stored["config"]["data"].get("stream", False)
    with pin_revisions(stored.get("revisions", {}) if stored else {}):
        date = datetime.date.fromisoformat(stored["date"] if stored else today)
        plan = agree(lambda: make_plan(config, date, stored))
        check_same_on_hosts(plan)
        check_same_run(folder, plan)
        plan = with_schedule(plan, stored)
        say(plan.data.summary)
        if plan.fit.memory:
            say(plan.fit.summary())
        trainer = Trainer(plan, folder.path)

        with _explaining_a_full_disk(folder), folder.owned(), cached_in(folder.path / "compiled"):
            check_same_run(folder, plan)  # Another process may have come and gone meanwhile.
            state = _train(trainer, folder, write_report)
            models = save_results(folder, plan, state.params)
            on_leader(write_report)
    if stream := plan.data.stream:
        say(on_leader(lambda: stream.final_summary(read_records(folder.metrics))))
    return models


def _train(trainer: Trainer, folder: RunFolder, write_report: Callable[[], object]) -> State:
    """Gives the last state, once its checkpoint is whole."""
    plan, config = trainer.plan, trainer.plan.config
    with while_running(trainer, "loading the weights", "state"):
        state = start(trainer, folder)
    first_step = state.step + 1
    with (
        frozen_heap(config),
        Signals() as signals,
        Checkpoints(folder.checkpoints, config.keep_checkpoints) as checkpoints,
        Logs(folder, config.logging, state.step, plan.steps, config.source) as logs,
    ):
        saver = Saver(trainer, folder, checkpoints, logs, state.step)
        evaluate, stalls = Evaluator(trainer, signals.check), Stalls(trainer, folder, state.step)
        evaluated = on_leader(lambda: [record["step"] for record in read_records(folder.evaluations)])
        try:
            while True:
                # After the checkpoint, so that an evaluation which fails costs no training.
                if state.step not in evaluated and (state.step == plan.steps or state.step % config.eval.every == 0):
                    with signals.discarding(), while_running(trainer, "evaluating", "decoding", "rows"):
                        record = evaluate(state)
                    on_leader(functools.partial(logs.evaluation, record))
                    if 0 < state.step < plan.steps:
                        on_leader(write_report)
                if state.step == plan.steps:
                    break
                with profiled(folder.path / "profile", state.step + 1 == config.logging.profile_step):
                    begun = time.perf_counter()
                    with signals.discarding(), while_running(trainer, "sampling", "decoding"):
                        drawn = trainer.draw(state)
                    with while_running(trainer, "training", "rows"):
                        state, values = trainer.learn(state, drawn)
                        jax.block_until_ready(state.params)
                    speed = rates(values, time.perf_counter() - begun, plan.policy.mesh)
                record = stalls.note({"step": state.step} | speed | values, drawn)
                if state.step == first_step:
                    on_leader(lambda: set_results_aside(folder))
                on_leader(functools.partial(logs.step, record))
                stalls.check(record)
                saver.save_if_due(state)
            checkpoints.wait()
            signals.check()
        except Stopped as stop:
            saver.save_and_wait(state)
            say(f"Stopped after step {state.step}, with nothing lost. The same command goes on from there.")
            stop.end()
        except BaseException as error:
            if not (isinstance(error, KeyboardInterrupt) and signals.is_pending):  # That is a second Ctrl-C.
                saver.save_after(error, state)
            raise
    stalls.finish()
    return state


@contextlib.contextmanager
def frozen_heap(config: ConfigDict) -> Iterator[None]:
    """In a run with large batches, keeps the garbage collector from going through the libraries and the data."""
    if config.batch_size * config.group_size < _MANY_EPISODES or gc.get_freeze_count():
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def _explaining_a_full_disk(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (OSError, UserError) as error:
        if not is_disk_full(error):
            raise
        steps = complete_steps(folder.checkpoints)
        kept = f"The checkpoint of step {steps[-1]} is whole" if steps else "There is no checkpoint yet"
        raise UserError(
            f"The disk is full, so the run in {folder.path} stops ({error}). {kept}. Free some space, or lower "
            "keep_checkpoints, and the same command goes on."
        ) from error
