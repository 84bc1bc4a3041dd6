"""Trains, and works with what a run leaves behind."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jaxrl_lm import training
from jaxrl_lm.api._arguments import Recipe, as_config, check, on_all_hosts
from jaxrl_lm.api._loading import choose_devices, rounded_shapes
from jaxrl_lm.api._report import report
from jaxrl_lm.config import KEYS, flatten, resolve
from jaxrl_lm.errors import UserError
from jaxrl_lm.files import as_path, check_bucket, is_remote, staged
from jaxrl_lm.hosts import on_leader, on_leader_with
from jaxrl_lm.models import (
    BaseModel,
    base_params,
    combine_params,
    find_lora,
    head_info_from_json,
    load_backbone,
    matches_base,
    save_adapter,
    save_merged,
    trainable_params,
)
from jaxrl_lm.recipes import get_config
from jaxrl_lm.runtime import Model, describe_model, make_mesh, with_heads
from jaxrl_lm.training import (
    POLICY,
    Checkpoints,
    RunFolder,
    as_recorded,
    complete_steps,
    read_records,
    stored_run,
    with_stored_defaults,
    with_task,
)


@dataclasses.dataclass(frozen=True)
class Run:
    """What `train` returns."""

    workdir: Path
    model: Model = dataclasses.field(repr=False)  # The final policy, still on its devices.
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)  # The lines of metrics.jsonl.
    evaluations: list[dict[str, Any]] = dataclasses.field(repr=False)  # The lines of evaluations.jsonl.
    roles: dict[str, Model] = dataclasses.field(repr=False)  # The other trained roles, such as the critic.


@on_all_hosts
def train(
    recipe: Recipe,
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Trains a model, or goes on with the run that `workdir` holds.

    Args:
      recipe: a recipe's name, a `.py` file with `get_config()`, or a config.
      workdir: the folder for metrics, checkpoints, the report and the final model. It may be `gs://BUCKET/NAME`.
      overrides: values by dotted config key, such as `{"steps": 10, "loss.fn": my_loss}`.
    """
    settings, overrides = flatten(as_config(recipe)), flatten(overrides or {})
    folder = RunFolder(workdir)
    if record := on_leader(lambda: stored_run(folder)):
        settings, overrides = with_stored_defaults(record, settings, overrides)
    config = resolve(settings, overrides, get_config)
    models = training.run(config, folder, write_report=lambda: report(folder.path))
    metrics, evaluations = on_leader(lambda: [read_records(folder.metrics), read_records(folder.evaluations)])
    return Run(folder.path, models.pop(POLICY), metrics, evaluations, models)


@on_all_hosts
def export(
    source: str | os.PathLike[str] | Model,
    out: str | os.PathLike[str],
    *,
    step: int | None = None,
    role: str = POLICY,
    adapter: bool = False,
    dtype: str = "float32",
) -> Path:
    """Writes a Hugging Face folder, with any LoRA adapter merged in, and returns its path.

    Args:
      source: the work directory of a run, or a model.
      out: a folder that is empty or does not exist yet.
      step: which of the run's checkpoints; by default the last.
      role: which of its trained roles.
      adapter: write only the LoRA adapter and the heads, in PEFT's format.
      dtype: of the weights: `float32`, `bfloat16`, `float16`, or `auto` for the one that the model's config names.
    """
    check(KEYS["export_dtype"].kind, dtype=dtype)
    if adapter and dtype != "float32":
        raise UserError("An adapter is always float32. Leave out dtype, or export the merged model.")
    target = as_path(out) if is_remote(out) else as_path(out).resolve()
    on_leader(lambda: _check_is_new(target))
    if isinstance(source, Model) and (step is not None or role != POLICY):
        raise UserError("step and role choose from a checkpoint, so the source must be a work directory.")
    model = source if isinstance(source, Model) else _restored(RunFolder(source), step, role)
    config, base = model.decoder.config, _unchanged_base(model) if model is source else model.base
    if adapter:
        on_leader_with(model.params, lambda params: _write_adapter(target, model.with_params(params), base))
    else:
        save_merged(target, model.folder, config, model.params, base, model.head_info, dtype)
    return target


def _check_is_new(target: Path) -> None:
    check_bucket(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Export to a new one.")


def _unchanged_base(model: Model) -> BaseModel | None:
    """The base of a user's model, unless they have changed more than the adapter."""
    if not (model.base and find_lora(model.params)):
        return None
    config, base = model.decoder.config, model.base
    return base if on_leader_with(model.params, lambda params: matches_base(config, params, base)) else None


def _write_adapter(target: Path, model: Model, base: BaseModel | None) -> None:
    if not base:
        raise UserError(
            "There is no adapter to export: that takes a run with lora.rank, or its model with the base unchanged. "
            "Export the whole model instead."
        )
    with staged(target) as folder:
        save_adapter(folder, model.folder, model.decoder.config, model.params, base, model.head_info)


def restored_with_base(folder: RunFolder, step: int | None, role: str, compute_dtype: str | None = None) -> Model:
    """A role to sample from, on the mesh that suits the devices."""
    model = _restored(folder, step, role, *choose_devices(folder.base_of(role), compute_dtype))
    if not model.base:
        return model
    base = load_backbone(model.base.folder(), model.decoder.config, base_params(rounded_shapes(model)))
    return model.with_params(combine_params(model.params, base))


def _restored(
    folder: RunFolder, step: int | None, role: str, mesh: Mesh | None = None, compute_dtype: str = "float32"
) -> Model:
    """A role with what a checkpoint holds of it. The base beneath an adapter stays abstract."""
    record = folder.record()
    heads = record["heads"]
    if role not in heads:
        raise UserError(f"The run in {folder.path} trained no role {role}. It has: {', '.join(heads)}.")
    steps = complete_steps(folder.checkpoints)
    if not steps:
        raise UserError(f"The run in {folder.path} has no checkpoint yet.")
    if step is not None and step not in steps:
        raise UserError(f"{folder.path} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    model = describe_model(folder.base_of(role), mesh or make_mesh(), compute_dtype)
    model = with_heads(with_task(model, record["config"]) if role == POLICY else model, heads[role])
    model = as_recorded(model, record["lora"][role]) if record.get("lora") else model
    model = dataclasses.replace(model, head_info=head_info_from_json(record.get("head_meanings", {}).get(role, {})))
    with Checkpoints(folder.checkpoints) as checkpoints:
        own = checkpoints.restore_role(step or steps[-1], role, trainable_params(model.params))
    return model.with_params(combine_params(model.params, own))
