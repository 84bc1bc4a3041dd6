"""Training: one run, a sweep of runs, the export of a result, and the checks that are worth making first."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
from ml_collections import ConfigDict

from jaxrl_lm import training
from jaxrl_lm.accelerators import parse_gpu, parse_tpu
from jaxrl_lm.api._families import add_stored_families
from jaxrl_lm.api._loading import check_arguments, on_all_hosts, restore_role
from jaxrl_lm.checking import run_check
from jaxrl_lm.config import COUNT, KEYS, flatten, resolve
from jaxrl_lm.errors import UserError, say, summarize
from jaxrl_lm.files import as_path, check_bucket, is_remote
from jaxrl_lm.hosts import on_leader, on_leader_with
from jaxrl_lm.models import BaseModel, default_export_dtype, find_lora, matches_base, save_adapter, save_merged
from jaxrl_lm.planning import plan_on, resolve_without_data
from jaxrl_lm.recipes import config_of_run, get_config, naming_lines, recipe_label
from jaxrl_lm.reports import is_incidental, report
from jaxrl_lm.runtime import Model
from jaxrl_lm.training import POLICY, RunFolder, build_streams, key_spellings, read_records, resolve_resumed, stored_run

Recipe: TypeAlias = str | os.PathLike[str] | ConfigDict | Mapping[str, Any]

_MAX_SWEEP_RUNS = 10_000
_MAX_FOLDER_NAME = 200


@dataclasses.dataclass(frozen=True)
class Run:
    """What `train` returns.

    Attributes:
      workdir: the run's folder, which has `report.html` and the final model in `model/`.
      model: the final policy, still on its devices.
      metrics: a dictionary for each step, as in metrics.jsonl.
      evaluations: a dictionary for each evaluation on held-out rows, as in evaluations.jsonl.
      roles: the other trained models by role, such as the critic.
      best_step: with `eval.best`, the step whose model is in `best/model/`.
    """

    workdir: Path
    model: Model = dataclasses.field(repr=False)
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    evaluations: list[dict[str, Any]] = dataclasses.field(repr=False)
    roles: dict[str, Model] = dataclasses.field(repr=False)
    best_step: int | None = None


@on_all_hosts
def train(
    recipe: Recipe | None,
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    from_run: str | os.PathLike[str] | None = None,
    step: training.StepChoice = None,
) -> Run:
    """Trains a model, or resumes the run that `workdir` holds.

    Args:
      recipe: a recipe's name, such as `"dpo"`, a `.yaml` file, a `.py` file with `get_config()`, a run's
        `config.json`, or a config. None stands for the settings of the run in `workdir`, or else of `from_run`.
      workdir: the folder for metrics, checkpoints, the report and the final model. It may be `gs://BUCKET/NAME`.
      overrides: values by dotted config key, such as `{"model.path": "distilbert/distilgpt2", "data.path":
        "pairs.jsonl", "loss.fn": my_loss}`.
      from_run: the work directory of a run to fork. The new run goes on from its checkpoint, with its optimiser's
        state and its place in the data.
      step: which of its checkpoints: a number, or `"best"`. By default the last.

    Returns:
      A `Run`, with the trained model and the metrics of every step.
    """
    folder = RunFolder(workdir)
    with naming_lines(recipe, flatten(overrides or {})):
        config, fork = resolve_run(recipe, folder, overrides or {}, from_run, step)
        models = training.train_to_the_end(config, folder, lambda: report(folder.path), fork)
    metrics, evaluations = on_leader(lambda: [read_records(folder.metrics), read_records(folder.evaluations)])
    best_step = on_leader(lambda: best.step if (best := training.find_best(folder)) else None)
    return Run(folder.path, models.pop(POLICY), metrics, evaluations, models, best_step)


def resolve_run(
    recipe: Recipe | None,
    folder: RunFolder,
    overrides: Mapping[str, Any],
    from_run: str | os.PathLike[str] | None = None,
    step: training.StepChoice = None,
) -> tuple[ConfigDict, training.Fork | None]:
    """The config that `train`'s arguments stand for, and the checkpoint to begin from if the run is a new fork."""
    if from_run is None and step is not None:
        raise UserError("step chooses the checkpoint to fork, so it needs a run (--from). A run's length is steps.")
    check_arguments(COUNT, step=None if step == "best" else step)
    fork = None if from_run is None else training.find_fork(folder, from_run, step)
    record = fork.record if fork else on_leader(lambda: stored_run(folder))
    if record:
        load = functools.partial(config_of_run, record) if recipe is None else functools.partial(_as_config, recipe)
        return resolve_resumed(record, load, overrides, get_config), fork
    if recipe is None:
        raise UserError(f"{folder.path} holds no run to resume. Name a recipe, or a run to fork.")
    return resolve(_as_config(recipe), overrides, get_config), None


def _as_config(recipe: Recipe) -> ConfigDict | Mapping[str, Any]:
    return get_config(recipe) if isinstance(recipe, str | os.PathLike) else recipe


def sweep(
    recipes: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Recipe],
    workdir: str | os.PathLike[str],
    over: Mapping[str, Sequence[Any] | Mapping[str, Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Trains or resumes a run for every combination of recipes and config values, one after another.

    A run that fails does not keep the others from running. Its error is raised at the end.

    Args:
      recipes: a recipe's name or file, a list of them, or recipes and configs by a name of your choice.
      workdir: gets a work directory for each run, such as `dpo,loss.beta=0.1,seed=0`.
      over: the values of each config key, such as `{"seed": range(3)}`. Values that are no number or text, such as
        functions, go in a dictionary by a name of your choice.
      overrides: what all runs have in common, as for `train`.

    Returns:
      The path of the page that compares the runs, for `show`.
    """
    if jax.process_count() > 1:
        raise UserError("A sweep runs on one host. On several, give each run to train, and compare them with report.")
    folder = as_path(workdir)
    runs = _sweep_runs(recipes, over or {}, flatten(overrides or {}), folder)
    if RunFolder(folder).is_run():
        raise UserError(f"{folder} is the work directory of one run. Give the sweep a folder of its own.")
    for name, (recipe, settings) in runs.items():  # A mistake in the last run should not wait for the others.
        try:
            build_streams(resolve_run(recipe, RunFolder(folder / name), settings)[0])
        except UserError as error:
            raise UserError(f"{name}: {error}") from error

    failures = []
    for number, (name, (recipe, settings)) in enumerate(runs.items(), 1):
        say(f"Run {number} of {len(runs)}: {name}")
        try:
            train(recipe, folder / name, settings)
        except Exception as error:  # Such as a batch size that does not fit in memory.
            failures.append(f"{name}: {error if isinstance(error, UserError) else summarize(error)}")
            say(failures[-1])
    # A run that failed on its way still counts, or a mean would be of the survivors.
    if begun := [folder / name for name in runs if RunFolder(folder / name).is_run()]:
        page = report(begun, folder / "comparison.html")
    if failures:
        raise UserError("\n".join([f"{len(failures)} of {len(runs)} runs failed.", *failures]))
    return page


def _sweep_runs(
    recipes: Any, over: Mapping[str, Any], common: dict[str, Any], folder: Path
) -> dict[str, tuple[Recipe, dict[str, Any]]]:
    """Each run's recipe and overrides by name. Seeds change slowest, so a stopped sweep has tried every setting."""
    if both := sorted(over.keys() & common.keys()):
        raise UserError(f"{', '.join(both)} is swept and also set for all runs. Remove one of the two.")
    if key := next(filter(is_incidental, over), None):
        raise UserError(f"{key} does not change a run's results, so runs that differ in it cannot be compared.")
    if isinstance(recipes, ConfigDict):
        raise UserError('Give the config a name, as in {"mine": config}.')
    if not isinstance(recipes, Mapping):
        listed = [recipes] if isinstance(recipes, str | os.PathLike) else list(recipes)
        recipes = _by_label("The recipes", [(recipe_label(x), x) for x in listed])
    # Each axis of the grid has its values by label. The recipes' axis has the empty key.
    axes = {"": _by_label("The recipes", list(recipes.items()))}
    axes |= {key: _axis(key, over[key]) for key in sorted(over)}
    loop_order = sorted(axes, key=lambda key: key != "seed")
    existing = {x.name for x in folder.iterdir()} if folder.is_dir() else set()
    # Editing a recipe file does not change the new runs of a sweep under way. A stored run reads it as `train` does.
    read_once = functools.cache(lambda label: _as_config(axes[""][label]))
    spellings = {
        label: [key_spellings(key, functools.partial(_as_config, x), common, get_config) for key in over]
        for label, x in axes[""].items()
    }
    runs = {}
    for count, combination in enumerate(itertools.product(*(axes[key] for key in loop_order))):
        if count == _MAX_SWEEP_RUNS:
            raise UserError(f"A sweep may have up to {_MAX_SWEEP_RUNS} runs.")
        labels = dict(zip(loop_order, combination, strict=True))
        values = {key: axes[key][label] for key, label in labels.items()}
        spelled = itertools.product(*spellings[labels[""]])
        names = [_run_name(labels[""], dict(zip(keys, map(labels.get, over), strict=True))) for keys in spelled]
        name = next((x for x in names if x in existing), names[0])
        if len(name) > _MAX_FOLDER_NAME:
            raise UserError(f"The folder name {name} has more than {_MAX_FOLDER_NAME} characters. Sweep fewer keys.")
        recipe = values.pop("")
        runs[name] = recipe if name in existing else read_once(labels[""]), common | values
    return runs


def _run_name(recipe: str, labels: Mapping[str, Any]) -> str:
    keys = sorted(labels, key=lambda key: (key == "seed", key))
    return ",".join([_slug(recipe), *(f"{_slug(key)}={_slug(labels[key])}" for key in keys)])


def _axis(key: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return _by_label(key, [(str(name), x) for name, x in given.items()])
    if isinstance(given, str) or not hasattr(given, "__len__"):
        raise UserError(f"To sweep {key}, give a list of values, not {given!r}.")
    if len(given) > _MAX_SWEEP_RUNS:
        raise UserError(f"A sweep may have up to {_MAX_SWEEP_RUNS} runs, and {key} has {len(given)} values.")
    if any(" at 0x" in str(x) for x in given):  # A folder named after an address could not be found again.
        raise UserError(f'The values of {key} need names. Give them as {{"name": value, ...}}.')
    return _by_label(key, [(str(x), x) for x in given])


def _by_label(what: str, items: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if not items:
        raise UserError(f"{what}: there is nothing to sweep. Give at least one value.")
    counts = collections.Counter(label.lower() for label, _ in items)  # Some file systems ignore case.
    if twice := [label for label, count in counts.items() if count > 1]:
        raise UserError(f"{what}: {twice[0]} is given twice, so two runs would share a folder.")
    return dict(items)


def _slug(text: str) -> str:
    """The text if it can be part of a folder's name, and otherwise its end with a hash of the whole."""
    if re.fullmatch(r"(?!\.)[\w.+-]{1,48}", text, re.ASCII):
        return text
    end = re.sub(r"[^\w+-]+", "_", text, flags=re.ASCII)[-32:].strip("_")
    return f"{end}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


@on_all_hosts
def export(
    source: str | os.PathLike[str] | Model,
    out: str | os.PathLike[str],
    *,
    step: training.StepChoice = None,
    role: str = POLICY,
    adapter: bool = False,
    dtype: str | None = None,
) -> Path:
    """Writes a checkpoint or a loaded model as a Hugging Face folder, with any LoRA adapter merged in.

    Args:
      source: the work directory of a run, or a model.
      out: a folder that is empty or does not exist yet.
      step: which of the run's checkpoints: a number, or `"best"` by its `eval.best`. By default the last.
      role: which of its trained roles.
      adapter: write only the LoRA adapter and the heads, in PEFT's format.
      dtype: of the weights: `float32`, `bfloat16`, `float16`, or `auto` for the one that the model's config names.
        By default it is the run's `export_dtype`. Failing that it is `bfloat16` for a model that came in bfloat16,
        computes in it and has no adapter, and otherwise `float32`.

    Returns:
      The folder's absolute path.
    """
    check_arguments(KEYS["export_dtype"].kind, dtype=dtype)
    if adapter and dtype not in (None, "float32"):
        raise UserError("An adapter is always float32. Leave out dtype, or export the merged model.")
    target = as_path(out) if is_remote(out) else as_path(out).resolve()
    on_leader(lambda: _check_is_new(target))
    if not isinstance(source, Model):
        folder = RunFolder(source)
        record = folder.record()
        add_stored_families(folder, record, may_import=False)
        model = restore_role(folder, step, role, compute_dtype=record["config"]["compute_dtype"])
        base, dtype = model.base, dtype or record["config"]["export_dtype"]
    elif step is None and role == POLICY:
        model, base = source, _unchanged_base(source)
    else:
        raise UserError("step and role choose from a checkpoint, so the source must be a work directory.")
    if adapter:
        on_leader_with(model.params, lambda params: _write_adapter(target, model.with_params(params), base))
    else:
        dtype = dtype or on_leader(lambda: default_export_dtype(model.folder, model.params, model.decoder.dtype.name))
        save_merged(target, model.folder, model.decoder.config, model.params, base, model.head_info, dtype)
    return target


def _check_is_new(target: Path) -> None:
    check_bucket(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Export to a new one.")


def _unchanged_base(model: Model) -> BaseModel | None:
    """The base model beneath a user's adapter, unless they have changed more than the adapter."""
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
    save_adapter(target, model.folder, model.decoder.config, model.params, base, model.head_info)


def plan(
    recipe: Recipe,
    tpu: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    gpu: str | None = None,
    slices: int = 1,
) -> dict[str, Any]:
    """Compiles a run for a TPU or for GPUs from shapes alone, to tell whether it fits before they are rented.

    Args:
      recipe: as for `train`. Each model's folder need hold only its config.json, and no data is read.
      tpu: one slice, such as `v5e-256`.
      overrides: values by dotted config key. What they leave open is chosen as `train` chooses it.
      gpu: in place of `tpu`, a model and a count, such as `h100-8`.
      slices: how many slices of the TPU the run spans.

    Returns:
      What `jaxrl-lm plan --json` prints, such as `fits` and the `mesh`. docs/planning.md explains each field.
    """
    if (tpu is None) == (gpu is None):
        raise UserError("Give either tpu, such as v5e-8, or gpu, such as h100-8.")
    machine = parse_gpu(str(gpu)) if tpu is None else parse_tpu(tpu)
    if gpu and slices != 1:
        raise UserError("slices is for TPUs. For several nodes, count all their GPUs, as in h100-64.")
    if not COUNT.accepts(slices):
        raise UserError(f"slices must be {COUNT.expected}, not {slices!r}.")
    with naming_lines(recipe, flatten(overrides or {})):
        return plan_on(resolve_without_data(_as_config(recipe), flatten(overrides or {})), machine, slices)


@on_all_hosts
def check_devices() -> dict[str, Any]:
    """Tests and times all devices on a model with random weights. It needs no download and no data.

    Each attention kernel, the sampler and a gradient are compared with the plain path in float32.

    Returns:
      What `jaxrl-lm check --json` prints. A failed comparison raises nothing, and makes `ok` false.
    """
    return run_check()
