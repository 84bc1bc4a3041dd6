"""The models that a finished run leaves in its folder."""

import dataclasses
import shutil
from collections.abc import Mapping

from jaxrl_lm import files
from jaxrl_lm.errors import say
from jaxrl_lm.hosts import agree, on_leader, on_leader_with
from jaxrl_lm.models import (
    CONFIG_AND_TOKENIZER_FILES,
    BaseModel,
    Params,
    copy_config_and_tokenizer,
    locate_model,
    save_adapter,
    save_merged,
)
from jaxrl_lm.runtime import Model
from jaxrl_lm.training._checks import head_meanings
from jaxrl_lm.training._folder import RunFolder
from jaxrl_lm.training._plan import Plan


def save_descriptions(folder: RunFolder, plan: Plan) -> None:
    """Keeps the config and tokenizer with which each saved role starts."""
    for role in plan.exported:
        if files.is_remote(folder.path):
            files.remove(folder.base_of(role))
        with files.staged(folder.base_of(role)) as target:
            copy_config_and_tokenizer(plan.roles[role].model.folder, target)


def restore_descriptions(folder: RunFolder, plan: Plan) -> None:
    """Puts back what `base/` has lost, from the starting models. A resumed run has been checked against those."""
    for role in plan.exported:
        source, kept = plan.roles[role].model.folder, folder.base_of(role)
        lost = [name for name in CONFIG_AND_TOKENIZER_FILES if (source / name).is_file() and not (kept / name).exists()]
        if lost:
            with files.staged(kept) as target:
                target.mkdir(parents=True, exist_ok=True)
                for name in lost:
                    shutil.copyfile(source / name, target / name)
            say(f"{kept} had lost {', '.join(lost)}. They have been copied from {plan.roles[role].path} again.")


def set_results_aside(folder: RunFolder) -> None:
    """Moves away the models of a run that has been extended, since they are no longer its last."""
    for path in (folder.roles, folder.adapter, folder.model):
        if path.exists():
            say(f"{path} is not of the run's latest step, and has been moved to {folder.set_aside(path, path.name)}.")


def save_results(folder: RunFolder, plan: Plan, params: Mapping[str, Params]) -> dict[str, Model]:
    """Writes the policy and each trained role, and returns them."""
    bases = {role: BaseModel(**x["base"]) for role, x in on_leader(folder.record).get("lora", {}).items()}
    meanings = head_meanings(plan)
    models = {
        x: dataclasses.replace(plan.roles[x].model, params=params[x], base=bases.get(x), head_info=meanings[x])
        for x in plan.exported
    }

    for role, model in reversed(models.items()):  # The policy's comes last, as its folder marks a finished run.
        _save(folder, role, model, plan.config.export_dtype)
    return models


def _save(folder: RunFolder, role: str, model: Model, dtype: str) -> None:
    source, config = agree(lambda: locate_model(folder.base_of(role), weights=False)), model.decoder.config

    def write_adapter(params: Params) -> None:
        assert model.base
        save_adapter(folder.adapter_of(role), source, config, params, model.base, model.head_info)

    if model.base:
        on_leader_with(model.params, write_adapter)
    save_merged(folder.model_of(role), source, config, model.params, model.base, model.head_info, dtype)
