"""What makes a run the run it is: its record in the run folder, and the comparison that guards a resume."""

import importlib.metadata
import json
import platform
import uuid
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from jaxrl_lm.config import (
    FUNCTION,
    KEYS,
    code_fingerprint,
    find_key,
    flatten,
    function_name,
    is_number,
    load_function,
    may_change,
    source_digests,
)
from jaxrl_lm.data import digest
from jaxrl_lm.models import fingerprint_weights, head_info_to_json, locate_model, pinned_commits
from jaxrl_lm.signatures import EMPTY, split_signature
from jaxrl_lm.training._adapters import describe_adapters
from jaxrl_lm.training._binding import is_schedule
from jaxrl_lm.training._checks import head_meanings
from jaxrl_lm.training._commits import commits_after
from jaxrl_lm.training._environments import named_tools
from jaxrl_lm.training._fitting import describe_devices
from jaxrl_lm.training._migrations import accepts_other_rows
from jaxrl_lm.training._plan import Plan

_PACKAGES = ("jaxrl-lm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "transformers", "tokenizers")
# A schedule is a function, so it is known by its values at these steps.
_PROBES = (*range(8), *(int(1.5**power) for power in range(6, 35)))


def describe_run(plan: Plan) -> dict[str, Any]:
    """The resolved config, with every hyperparameter, and fingerprints of data, weights and code."""
    values, defaults = flatten(plan.config) | _hyperparameters(plan, "values"), _defaults(plan)
    functions = {key: load_function(x, key) for key, x in values.items() if _names_function(key) and x is not None}
    functions |= {key: x for key, x in values.items() if callable(x) and not _is_schedule(key, x, defaults.get(key))}
    functions |= {f"env.tools[{i}]": tool for i, tool in enumerate(named_tools(plan.config.env))}
    names = ["model.path", "reward.model", *(f"roles.{name}.path" for name in plan.config.roles)]
    names += [key for key in values if key.startswith("reward.terms.") and key.endswith(".model")]
    models = {key: values[key] for key in names if values.get(key)}
    held_out = [example.row for example in plan.data.held_out]
    return {
        "config": unflatten_dict(
            {key: _plain(key, x, defaults.get(key)) for key, x in sorted(values.items())}, sep="."
        ),
        "data": plan.data.fingerprints,
        "held_out": {
            "rows": [x.number for x in held_out],
            "digest": digest([[x.prompt, x.own_columns] for x in held_out]),
        },
        "weights": {key: fingerprint_weights(locate_model(path, weights=False)) for key, path in models.items()},
        "code": {key: code_fingerprint(fn) for key, fn in functions.items()},
        "files": {key: digests for key, fn in functions.items() if (digests := source_digests(fn))},
        "heads": {name: list(plan.roles[name].model.params.get("heads", ())) for name in plan.exported},
        "roles": {name: list(role.model.params.get("heads", ())) for name, role in plan.roles.items()},
        "lora": describe_adapters(plan.roles),
        "date": plan.policy.tokenizer.date.isoformat(),
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
        "devices": describe_devices(list(plan.policy.mesh.devices.flat)),
    } | ({"fit": plan.fit.sizes()} if plan.fit.memory else {})


def next_record(stored: Mapping[str, Any], plan: Plan, done: int) -> dict[str, Any]:
    """The record of a run that goes on after step `done`. `stored` is empty if it has never finished a step."""
    record: dict[str, Any] = describe_run(plan)
    record |= {
        "id": stored.get("id") or uuid.uuid4().hex,
        "head_meanings": {role: head_info_to_json(x) for role, x in head_meanings(plan).items()},
        "revisions": pinned_commits(),
        "commits": commits_after(stored.get("commits", {}) if done else {}),
    }
    record |= {key: stored[key] for key in ("first_format_version",) if key in stored}
    if not done:
        return record
    record["weights"] = stored["weights"]  # The files that they were taken from may no longer be at hand.
    record["earlier_code"] = list(stored.get("earlier_code", ()))
    if done == plan.steps:  # Nothing is trained, so the record still says what the run was made with.
        return record | {key: stored.get(key, {}) for key in ("code", "files", "commits", "versions", "devices")}
    if _edited_functions(stored, record):
        record["earlier_code"].append({"until_step": done, "code": stored["code"], "files": stored.get("files", {})})
    return record


def edits(stored: Mapping[str, Any], key: str, code: str | None, files: Mapping[str, str]) -> list[str]:
    """Where the function `key` differs from the stored run's. A fingerprint that the run lacks shows nothing."""
    old_code, old_files = stored["code"].get(key), stored.get("files", {}).get(key)
    found = [x for x in sorted({*old_files, *files}) if old_files.get(x) != files.get(x)] if old_files else []
    return found or (["its definition or its arguments"] if code and old_code and code != old_code else [])


def _edited_functions(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, list[str]]:
    found = {key: edits(stored, key, code, current["files"].get(key, {})) for key, code in current["code"].items()}
    return {key: places for key, places in found.items() if places and not may_change(key)}


def differences(stored: Mapping[str, Any], plan: Plan) -> list[str]:
    """Each change that keeps `plan` from continuing the stored run, in words."""
    current = describe_run(plan)
    old, new = flatten(stored["config"]), flatten(current["config"])
    # A key that did not exist when the run began counts as having had its default.
    old = {key: _plain(key, x, x) for key, x in _defaults(plan).items()} | old
    changed = [key for key in sorted(old | new) if not may_change(key) and not _same(old.get(key), new.get(key))]
    if stored["format_version"] == 1:  # Such a run may have to set aside a column that it ignored.
        changed = [key for key in changed if not key.startswith("data.columns.unused_")]
    found = [f"{key} was {_show(old.get(key))} and is now {_show(new.get(key))}" for key in changed]
    if found:
        return found  # Other data or code is then most likely a consequence.
    for role, heads in current["roles"].items():
        if stored["roles"].get(role) != heads:
            found.append(f"the metrics now need the role {role}, or its heads, otherwise than the checkpoints hold it")
    for key, now in current["data"].items():
        if stored["data"][key] != now and not (stored["format_version"] == 1 and accepts_other_rows(stored, plan)):
            found.append(f"the rows of {key}, or their tokens, have changed")
    for key, now in current["weights"].items():
        if now and stored["weights"].get(key) not in (None, now):
            found.append(f"the weights at {key} have changed")
    for role, now in current["lora"].items():
        if stored["lora"].get(role, now)["base"]["digest"] != now["base"]["digest"]:
            found.append(f"{now['base']['name']}, the base model of {role}, has changed")
    if not plan.config.allow_changed_code:
        for key, places in _edited_functions(stored, current).items():
            where = ", ".join(places)
            found.append(f"the code of {key} has changed, in {where} (allow_changed_code=true accepts that)")
    return found


def _hyperparameters(plan: Plan, field: str) -> dict[str, Any]:
    sections: dict[str, Any] = {x.section: x for x in (*plan.streams.functions, *plan.method.selection.values())} | {
        x.section: x for x in plan.optimizers.values()
    }
    found = {name: getattr(section, field) for name, section in sections.items()}
    if program := plan.rollouts.programs.user:
        found["rollout"] = program.values if field == "values" else split_signature(program.fn, "rollout.fn")[1]
    return {f"{name}.{key}": x for name, own in found.items() for key, x in own.items() if x is not EMPTY}


def _defaults(plan: Plan) -> dict[str, Any]:
    return {name: key.default for name, key in KEYS.items()} | _hyperparameters(plan, "defaults")


def _is_schedule(key: str, value: Any, default: Any) -> bool:
    """A program may be given a tool or a judge, so its hyperparameter is a schedule only if the default is a number."""
    return is_schedule(value, default) and (is_number(default) or not key.startswith("rollout."))


def _names_function(name: str) -> bool:
    return name.endswith(".fn") or ((key := find_key(name)) is not None and key.kind is FUNCTION)


def _plain(key: str, value: Any, default: Any) -> Any:
    """A config value as JSON."""
    if key in ("data.path", "eval.path") and isinstance(value, list):
        return "rows given in Python"
    if callable(value):
        takes_a_number = key.endswith("optimizer.learning_rate") or not ("optimizer." in key and default is None)
        if _names_function(key) or key.startswith("env.") or not (takes_a_number and _is_schedule(key, value, default)):
            return function_name(value)
        return [[step, float(value(np.int32(step)))] for step in _PROBES]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    return json.loads(json.dumps(value, default=lambda x: type(x).__name__))


def _is_probed(value: Any) -> bool:
    return isinstance(value, list) and [x[:1] for x in value if isinstance(x, list)] == [[step] for step in _PROBES]


def _same(old: Any, new: Any) -> bool:
    if _is_probed(old) and _is_probed(new):
        return bool(np.allclose(old, new, rtol=1e-5, atol=0, equal_nan=True))  # Hardware may round differently.
    return bool(old == new)


def _show(value: Any) -> str:
    return f"a schedule from {value[0][1]:g} to {value[-1][1]:g}" if _is_probed(value) else repr(value)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
