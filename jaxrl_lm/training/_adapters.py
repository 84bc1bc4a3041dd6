"""LoRA for any method: each role becomes a frozen base, which roles share, and what the role adds to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm.errors import UserError
from jaxrl_lm.models import BaseModel, Lora, base_model_name, choose_lora, describe_lora, find_lora, read_lora
from jaxrl_lm.runtime import Model, with_adapter
from jaxrl_lm.training._roles import Role, first_leader


def with_adapters(settings: ConfigDict, roles: Mapping[str, Role]) -> dict[str, Role]:
    """The roles under `settings`, the section `lora`. A role that never changes keeps the adapter of its path."""
    if settings.rank is None:
        return dict(roles)
    adapted = {}
    for name, role in roles.items():
        leader, base = roles[first_leader(roles, name)], base_model_name(role.path)
        if base_model_name(leader.path) != base:
            raise UserError(
                f"With lora.rank, roles.{name} follows only the adapter of {role.follows}, so both need the same base "
                f"model. Set roles.{name}.path to None."
            )
        stored = _stored(role.model)
        lora = _chosen(settings, leader.model) if leader.whole else stored
        if stored not in (None, lora):
            raise UserError(
                f"The adapter {role.path} has {_show(stored, role.model)}, but the role {name} is to have "
                f"{_show(lora, role.model)}. Give these keys the adapter's values, or start from a merged model."
            )
        adapted[name] = dataclasses.replace(role, model=with_adapter(role.model, lora), base=base)
    return adapted


def describe_adapters(roles: Mapping[str, Role]) -> dict[str, Any]:
    """For a run's record: each role's base, and the settings of its adapter."""
    return {
        name: {"base": vars(BaseModel.at(role.base)), "adapter": (lora := find_lora(role.model.params)) and vars(lora)}
        for name, role in roles.items()
        if role.base
    }


def as_recorded(model: Model, record: Mapping[str, Any]) -> Model:
    """The abstract model of a role, with what `describe_adapters` said of it."""
    lora = Lora(**record["adapter"] | {"layers": tuple(record["adapter"]["layers"])})
    return dataclasses.replace(with_adapter(model, lora), base=BaseModel(**record["base"]))


def _stored(model: Model) -> Lora | None:
    return read_lora(model.folder, model.decoder.config, model.params)


def _chosen(settings: ConfigDict, model: Model) -> Lora:
    config, stored = model.decoder.config, _stored(model)
    return choose_lora(config, model.params, stored, settings.rank, settings.alpha, settings.targets, "lora.")


def _show(lora: Lora | None, model: Model) -> str:
    assert lora is not None
    return describe_lora(model.decoder.config, model.params, lora, "lora.")
