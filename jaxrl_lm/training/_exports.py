"""The models that a run writes at its end, in Hugging Face's format, and the starting files that those are made of."""

import dataclasses
import shutil
from collections.abc import Mapping

import jax

from jaxrl_lm import files, models
from jaxrl_lm.config import flatten
from jaxrl_lm.errors import say
from jaxrl_lm.hosts import agree, on_leader, on_leader_with
from jaxrl_lm.models import Params
from jaxrl_lm.runtime import Model
from jaxrl_lm.training._best import shared_best, start_is_better
from jaxrl_lm.training._checkpoints import Checkpoints, DamagedCheckpointError
from jaxrl_lm.training._checks import head_meanings
from jaxrl_lm.training._setup import Setup
from jaxrl_lm.training._workdir import RunFolder


def save_starting_files(folder: RunFolder, setup: Setup) -> None:
    """Copies to `base/` the config and tokenizer with which each saved role starts."""
    for role in setup.exported:
        files.remove(folder.base_of(role))
        with files.staged(folder.base_of(role)) as target:
            models.copy_config_and_tokenizer(setup.roles[role].model.folder, target)


def restore_starting_files(folder: RunFolder, setup: Setup) -> None:
    """Puts back what `base/` has lost, from the starting models. A resumed run has been checked against those."""
    for role in setup.exported:
        source, kept = setup.roles[role].model.folder, folder.base_of(role)
        lost = [x for x in models.CONFIG_AND_TOKENIZER_FILES if (source / x).is_file() and not (kept / x).exists()]
        if lost:
            with files.staged(kept) as target:
                target.mkdir(parents=True, exist_ok=True)
                for name in lost:
                    shutil.copyfile(source / name, target / name)
            say(f"{kept} had lost {', '.join(lost)}. They have been copied from {setup.roles[role].path} again.")


def save_models(folder: RunFolder, setup: Setup, params: Mapping[str, Params]) -> dict[str, Model]:
    """Writes the policy and each trained role in Hugging Face's format, and returns them."""
    bases = {role: models.BaseModel(**x["base"]) for role, x in on_leader(folder.record)["lora"].items()}
    head_info = head_meanings(setup)
    trained = {
        x: dataclasses.replace(setup.roles[x].model, params=params[x], base=bases.get(x), head_info=head_info[x])
        for x in setup.exported
    }
    if setup.config.eval.best:
        _save_best_models(folder, setup, trained)
    for role, model in reversed(trained.items()):  # The policy's comes last, as its folder marks a finished run.
        _save_model(folder, folder, role, model, setup.config.export_dtype)
    if keys := _prompt_keys(setup):
        say(f"A saved model does not know of {', '.join(keys)}. Prompt it in the same way, as `eval --run` does.")
    return trained


def _prompt_keys(setup: Setup) -> list[str]:
    """Lists the keys that give the run's prompts a template or a system prompt."""
    given = {key: x for key, x in flatten(setup.config.data, "data.").items() if x and ".columns." not in key}
    return [key for key in given if key.endswith((".template", ".system"))]


def _save_best_models(folder: RunFolder, setup: Setup, last: Mapping[str, Model]) -> None:
    """Writes the models of the best checkpoint under `best/`, one at a time. `last` are those of the last step."""
    name, best, out = setup.config.eval.best, shared_best(folder), RunFolder(folder.best)
    if best is None:
        say(f"No evaluation after the first has a value of {name}, so there is no best checkpoint.")
        return
    for role, model in reversed(list(last.items())):
        abstract = setup.roles[role].own(setup.roles[role].abstract_params())
        if best.step != setup.steps and jax.tree.leaves(abstract):
            try:
                with Checkpoints(folder.checkpoints) as checkpoints:
                    own = checkpoints.restore_role(best.step, role, abstract)
            except DamagedCheckpointError as error:  # The last step's models are still to be written.
                say(f"{error} It was the best, so {out.model} is not written.")
                return
            model = model.with_params(models.combine_params(model.params, own))
        _save_model(folder, out, role, model, setup.config.export_dtype)
    say(f"The best held-out {name} is {best.value:.4g}, at step {best.step}. That model is in {out.model}.")
    if on_leader(lambda: start_is_better(folder, best)):
        say("The starting model did better than any checkpoint.")


def _save_model(folder: RunFolder, out: RunFolder, role: str, model: Model, dtype: str | None) -> None:
    source = agree(lambda: models.locate_model(folder.base_of(role), weights=False))
    config = model.decoder.config
    dtype = dtype or on_leader(lambda: models.default_export_dtype(source, model.params, model.decoder.dtype.name))

    def write_adapter(params: Params) -> None:
        assert model.base
        models.save_adapter(out.adapter_of(role), source, config, params, model.base, model.head_info)

    if model.base:
        on_leader_with(model.params, write_adapter)
    models.save_merged(out.model_of(role), source, config, model.params, model.base, model.head_info, dtype)


def set_models_aside(folder: RunFolder) -> None:
    """Moves away the models of a run that has been extended, since they are no longer its last."""
    best = [folder.best] if RunFolder(folder.best).model.exists() else []
    for path in (*best, folder.roles, folder.adapter, folder.model):
        if path.exists():
            target = folder.set_aside(path, path.name)
            say(f"{path} is not of the run's latest step, and has been moved to {target}.")
