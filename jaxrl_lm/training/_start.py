"""Begins a run in its folder, or takes up the one that is there."""

from collections.abc import Sequence
from typing import Any

from jaxrl_lm.config import flatten
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.files import is_remote
from jaxrl_lm.hosts import gather, is_sharing, on_leader
from jaxrl_lm.training._checkpoints import Checkpoints, DamagedCheckpointError, complete_steps
from jaxrl_lm.training._folder import RunFolder, read_records
from jaxrl_lm.training._identity import describe_run, differences, next_record
from jaxrl_lm.training._plan import Plan
from jaxrl_lm.training._results import restore_descriptions, save_descriptions
from jaxrl_lm.training._step import State, Trainer


def has_results(folder: RunFolder) -> bool:
    """Whether the run in `folder` has finished a step."""
    return bool(read_records(folder.metrics) or folder.model.exists() or complete_steps(folder.checkpoints))


def stored_run(folder: RunFolder) -> dict[str, Any] | None:
    """The record of the run to go on with. One that never finished a step has nothing to lose, and may be replaced."""
    stored = folder.stored()
    return stored if stored and has_results(folder) else None


def check_same_run(folder: RunFolder, plan: Plan) -> None:
    def check() -> None:
        stored = stored_run(folder)
        if stored and (found := differences(stored, plan)):
            raise UserError(
                f"{folder.path} holds a different run: {'; '.join(found)}. "
                "Undo that to resume, or use another work directory."
            )

    on_leader(check)


def check_same_on_hosts(plan: Plan, sections: Sequence[str] = ("config", "data", "code", "files", "versions")) -> None:
    """JAX takes on trust that all hosts give it the same program and the same batch."""

    def describe() -> dict[str, str]:
        record = describe_run(plan)
        return {key: repr(x) for key, x in flatten({name: record[name] for name in sections}).items()}

    first, *others = gather(describe) if is_sharing() else [{}]
    for host, other in enumerate(others, 1):
        if names := [key for key in first | other if first.get(key) != other.get(key)]:
            raise UserError(
                f"Host {host} differs from host 0 in {', '.join(names)}. "
                "Give every host the same command, files and packages."
            )


def start(trainer: Trainer, folder: RunFolder) -> State:
    """The state of the last whole checkpoint, or the first."""
    plan = trainer.plan
    steps = on_leader(lambda: _steps_saved(folder, plan))
    state = _restore_latest(trainer, folder, steps) if steps else trainer.first_state()
    done = state.step
    if done:
        say(f"Resuming after step {done}." if done < plan.steps else f"The run has done all its {done} steps.")
    check_same_on_hosts(plan, ["lora"] if done else ["lora", "weights"])

    def prepare_folder() -> None:
        _report_gaps_in_logs(folder, done)
        folder.write_record(next_record(stored_run(folder) or {}, plan, done))
        if done:
            restore_descriptions(folder, plan)
        else:
            save_descriptions(folder, plan)

    on_leader(prepare_folder)
    return state


def _steps_saved(folder: RunFolder, plan: Plan) -> list[int]:
    steps = complete_steps(folder.checkpoints)
    if steps and steps[-1] > plan.steps:
        raise UserError(
            f"The run in {folder.path} has done {steps[-1]} steps, so steps cannot be {plan.steps}. Raise it."
        )
    if not steps and folder.model.exists():
        raise UserError(
            f"{folder.path} holds a finished run whose checkpoints are gone, so it cannot be resumed. To train its "
            f"model further, set model.path={folder.model} and use another work directory."
        )
    logged = len(read_records(folder.metrics))
    if logged and not steps:
        # The folder is made before the first step, and a second save begins only once the first is whole.
        is_deleted = not is_remote(folder.path) and not folder.checkpoints.exists()
        if is_deleted or logged > 2 * folder.record()["config"]["checkpoint_every"]:
            raise UserError(
                f"The run in {folder.path} has done {logged} steps, but its checkpoints are gone. Put them back in "
                f"{folder.checkpoints}. To begin again, use another work directory or remove {folder.metrics.name}."
            )
    return steps


def _restore_latest(trainer: Trainer, folder: RunFolder, steps: Sequence[int]) -> State:
    """Damaged checkpoints are set aside only once an earlier one has opened, as the fault may not be in the files."""
    damaged: dict[int, DamagedCheckpointError] = {}
    abstract = trainer.without_bases(trainer.abstract_state)

    def set_aside() -> None:
        for step, error in damaged.items():
            target = folder.set_aside(folder.checkpoints / str(step), f"checkpoint-{step}")
            say(f"{error} It has been moved to {target}, and the run goes on from an earlier one.")

    with Checkpoints(folder.checkpoints) as checkpoints:
        for step in reversed(steps):
            try:
                state = checkpoints.restore(step, abstract, trainer.plan.rollouts.rows.codecs)
            except DamagedCheckpointError as error:
                damaged[step] = error
                continue
            on_leader(set_aside)
            return trainer.with_bases(state)
    others = " None of those can be read either." if len(steps) > 1 else ""
    raise UserError(f"{damaged[steps[-1]]}{others} Restore it from a copy, or begin again in another work directory.")


def _report_gaps_in_logs(folder: RunFolder, done: int) -> None:
    logged = {record["step"] for record in read_records(folder.metrics)}
    if missing := sorted(set(range(1, done + 1)) - logged):
        say(
            f"{folder.metrics} has lost {len(missing)} of its steps, from {missing[0]} to {missing[-1]}. The weights "
            "are whole, but the logs and the report will lack those steps."
        )
    if done and not read_records(folder.evaluations):
        say(f"{folder.evaluations} has lost its evaluations. The report will lack those before step {done}.")
    if max(logged, default=0) > done:
        say(f"The log goes to step {max(logged)}, but no checkpoint does, so the steps from {done + 1} are run again.")
