"""Builds a run's config from defaults, a recipe and overrides, and checks it."""

import ast
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from jaxrl_lm.config import _keys as _keys_env
from jaxrl_lm.config import _keys as _keys_reward
from jaxrl_lm.config._functions import function_name, load_function
from jaxrl_lm.config._keys import (
    COLUMNS,
    FUNCTION_SECTIONS,
    KEYS,
    METHOD_SECTIONS,
    ROLE_KEYS,
    STREAM_KEYS,
    find_key,
    is_number,
    split_stream,
    stream_prefix,
)
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.signatures import split_signature

Settings: TypeAlias = ConfigDict | Mapping[str, Any]

REQUIRED = "..."  # In a recipe, a value that the user has to give.
_WORDS = {"true": True, "false": False, "none": None, "null": None}
# Setting the first key by an override clears what the recipe said about the others, which are its alternatives.
_ALTERNATIVES = {
    "steps": ("epochs",),
    "epochs": ("steps",),
    "eval.path": ("eval.holdout",),
    "eval.holdout": ("eval.path",),
}


LINK = re.compile(r"stages\.(\w+)_([0-9]+)\.fn")  # The key of a numbered link in a chain of stages.
LORA_FACTOR = 10


class DefaultRate(float):
    """A learning rate that the user has not chosen. It is for all weights, and LoRA gets `LORA_FACTOR` times it."""


class SameAs(int):
    """In a recipe, a count that follows the key `key` if that is set."""

    key: str

    @classmethod
    def of(cls, key: str, default: int) -> "SameAs":
        count = cls(default)
        count.key = key
        return count


def make_config(values: Mapping[str, Any]) -> ConfigDict:
    """A config with every default, and these values by dotted key."""
    flat = {name: key.default for name, key in KEYS.items()}
    flat["optimizer.learning_rate"] = DefaultRate(flat["optimizer.learning_rate"])
    streams = _stream_names(values)
    flat |= {stream_prefix(stream) + name: key.default for stream in streams for name, key in STREAM_KEYS.items()}
    flat |= values
    sections: dict[str, Any] = {name: {} for name in METHOD_SECTIONS}
    nested = sections | {"roles": {}, "streams": {}} | unflatten_dict(flat, sep=".")
    for stream in streams:
        nested["streams"][stream] = sections | nested["streams"][stream]
    # Types are checked in `resolve`. ConfigDict's own check would refuse a function or a schedule in place of a number.
    config = ConfigDict(type_safe=False, convert_dict=False)
    for name, value in nested.items():
        config[name] = _section(value)
    return config


def _stream_names(keys: Iterable[str]) -> list[str]:
    return sorted({split_stream(key)[0] for key in keys} - {""})


def _section(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return ConfigDict({name: _section(x) for name, x in value.items()}, type_safe=False)


def updated(config: ConfigDict, values: Mapping[str, Any], remove: Iterable[str] = ()) -> ConfigDict:
    """A copy of a resolved config with these values by dotted key, and without the sections `remove`."""
    removed = tuple(f"{section}." for section in remove)
    return make_config({key: x for key, x in flatten(config).items() if not key.startswith(removed)} | dict(values))


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of a config, or of nested dictionaries, by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def column_names(config: ConfigDict) -> dict[str, str]:
    """What `data.columns` maps."""
    return {key.removeprefix(COLUMNS): x for key, x in flatten(config).items() if key.startswith(COLUMNS) and x}


def parse_value(name: str, text: str) -> Any:
    """The value that `text` stands for on the command line."""
    key = find_key(name)
    if key is not None and key.kind.is_text:
        text = text.replace("\\n", "\n") if name == "step_separator" else text
        return None if text.lower() in ("none", "null") else text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return text


def resolve(
    recipe: Settings, overrides: Mapping[str, Any], get_recipe: Callable[[str], Settings] | None = None
) -> ConfigDict:
    """A new, checked config. The hyperparameters of functions are checked when these are bound.

    `get_recipe` looks up the recipes that streams name.
    """
    recipe, overrides = flatten(recipe), flatten(overrides)
    values = _overridden(_within("", recipe), _within("", overrides))
    for stream in _stream_names(recipe | overrides):
        values |= _resolve_stream(stream, _within(stream, recipe), _within(stream, overrides), get_recipe)
        if any(key.startswith(f"roles.{stream}.") and x is not None for key, x in values.items()):
            values.setdefault(f"{stream_prefix(stream)}role", stream)
    if values.get("rollout.fn") is not None:
        if values.get("source", "data") == "data":
            values["source"] = "policy"  # The role that a program samples from by default.
        if values.get("group_size") is None:
            values["group_size"] = 1
    values.setdefault("optimizer.learning_rate", make_config({}).optimizer.learning_rate)
    for name, value in values.items():
        if isinstance(value, DefaultRate) and values.get("lora.rank") is not None:
            value = float(f"{value * LORA_FACTOR:.12g}")  # 1e-05, and not 9.999999999999999e-06.
        if isinstance(value, SameAs):
            value = values.get(value.key, value)
        values[name] = _checked(name, value, values)
    config = make_config(values)
    _check_together(config)
    return config


def _within(stream: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a stream, by their keys within it."""
    return {split_stream(name)[1]: x for name, x in values.items() if split_stream(name)[0] == stream}


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The overrides, and the values that they do not clear. Messages put `prefix` before each key."""
    for name in overrides:
        _check_link(name, values, overrides, prefix)
    for name, value in overrides.items():
        if value is not None or name.endswith(".fn"):
            values = {other: x for other, x in values.items() if not _displaces(name, value, other, values)}
    return {**values, **overrides}


def _resolve_stream(
    stream: str, own: Mapping[str, Any], overrides: Mapping[str, Any], get_recipe: Callable[[str], Settings] | None
) -> dict[str, Any]:
    """A stream's values by full key: those of its recipe, overridden by its `own`, and those by `overrides`."""
    prefix = stream_prefix(stream)
    recipe = _checked(f"{prefix}recipe", overrides.get("recipe", own.get("recipe")), {})
    if recipe is not None:
        assert get_recipe is not None
        defaults = {key: x for key, x in flatten(get_recipe(recipe)).items() if key.split(".")[0] in METHOD_SECTIONS}
        own = _overridden(defaults, own, prefix)
    return {prefix + name: x for name, x in _overridden(own, overrides, prefix).items()}


def is_same_function(first: Any, second: Any) -> bool:
    """Whether two values of a key such as `loss.fn` are the same function, as a name or as an object."""
    if first is None or second is None or first == second:
        return bool(first == second)
    try:
        return load_function(first, "") == load_function(second, "")
    except UserError:  # If it is the one that is used, it is reported when it is bound.
        return False


def _check_link(name: str, values: Mapping[str, Any], overrides: Mapping[str, Any], prefix: str) -> None:
    """Refuses an override that may be meant to add a link, but would remove one. A KL term may replace a KL term."""
    link, old, new = LINK.fullmatch(name), values.get(name), overrides[name]
    if not link or old is None or new is None or is_same_function(old, new):
        return
    inputs = (split_signature(load_function(x, name), name)[0] for x in (old, new))
    if all(names.keys() & {"ref_logp", "ref_kl"} for names in inputs):
        return
    free = int(link[2]) + 1
    while any(x.get(f"stages.{link[1]}_{free}.fn") for x in (values, overrides)):
        free += 1
    raise UserError(
        f"{prefix}{name} is {function_name(old)} in this recipe, which {function_name(new)} would remove. To run yours "
        f"after it, set {prefix}stages.{link[1]}_{free}.fn instead. To run yours in its place, do that and also set "
        f"{prefix}{name}=None."
    )


def _displaces(name: str, value: Any, other: str, values: Mapping[str, Any]) -> bool:
    """Whether the override `name` clears the recipe's key `other`. Hyperparameters go with their function."""
    if name.startswith("roles.") and name.endswith((".follow_rate", ".copy_every")) and value is not None:
        return other in (f"{name.rpartition('.')[0]}.{key}" for key in ("follow_rate", "copy_every"))
    if name.startswith("loss.terms.") and name.endswith(".fn") and not other.startswith("loss.terms."):
        return other.startswith("loss.") and other != "loss.heads" and not other.startswith("loss.plus.")
    if name.endswith(".fn") and name.startswith(FUNCTION_SECTIONS) and not is_same_function(value, values.get(name)):
        stays = value is not None and other in (name.removesuffix("fn") + key for key in ("weight", "heads"))
        kept = stays or (other in KEYS and other != name) or (name == "loss.fn" and other.startswith("loss.plus."))
        return other.startswith(name.removesuffix("fn")) and not kept
    return value is not None and (other in _ALTERNATIVES.get(name, ()) or _keys_reward.displaces(name, other))


def _is_in_function_section(name: str) -> bool:
    """Whether a key is where a function or its hyperparameters are. Which there are is checked when it is bound."""
    stream, within = split_stream(name)
    section, *rest = within.split(".")
    if stream and section not in METHOD_SECTIONS:
        return False
    if section == "roles" and rest[1:2] == ["optimizer"]:
        section, rest = "optimizer", rest[2:]
    if within.startswith(("loss.terms", "loss.plus")):
        depth = 3
    else:
        depth = 1 if section in ("loss", "optimizer", "env", "rollout") else 2
    return section in FUNCTION_SECTIONS and len(rest) == depth and all(part.isidentifier() for part in rest)


def _checked(name: str, value: Any, values: Mapping[str, Any]) -> Any:
    key = find_key(name)
    if key is None:
        if _is_in_function_section(name):
            return value
        if name.split(".")[0] == "streams":
            raise UserError(
                f"Unknown config key {name}. Under streams.NAME there are the keys {', '.join(STREAM_KEYS)} and the "
                f"sections {', '.join(METHOD_SECTIONS)}. All other keys are the whole run's."
            )
        known = [*KEYS, *values.keys() - {name}, *(f"roles.ref.{x}" for x in ROLE_KEYS), f"{COLUMNS}prompt"]
        known += _keys_reward.neighbours(name)
        raise UserError(f"Unknown config key {name}.{did_you_mean(name, known)} docs/config.md lists the keys.")
    if value is None and key.default is None:
        return None
    if not key.kind.accepts(value):
        raise UserError(f"{name} must be {key.kind.expected}, not {repr(value)[:80]}.")
    if is_number(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if value is None or isinstance(value, str | bool) or callable(value) else list(value)


def _check_together(config: ConfigDict) -> None:
    flat = flatten(config)
    needed = ["model.path"] + ["data.path"] * (config.env.fn is None or config.source == "data")
    for name in flat:
        if flat[name] is REQUIRED or (flat[name] is None and name in needed):
            raise UserError(f"This recipe needs {name}. Set it with --config.{name}=...")
    for first, second in (("steps", "epochs"), ("eval.path", "eval.holdout")):
        if flat[first] is not None and flat[second] is not None:
            raise UserError(f"{first} and {second} are both set. Set one of them to None.")
    if config.group_size is None and config.source != "data":
        raise UserError(f"source={config.source} needs a group_size: how many episodes to sample for each prompt.")
    if config.batch_size % config.minibatches:
        raise UserError(f"minibatches={config.minibatches} must divide batch_size={config.batch_size}.")

    if config.streams and config.rollout.fn is None:
        raise UserError(
            f"streams.{min(config.streams)} is set, but only a rollout program can send episodes to a stream. Set "
            "rollout.fn to one that does so with x.replace(stream=...)."
        )

    _keys_reward.check(config.reward)
    unused: dict[str, str] = {}
    if config.rollout.fn is None:
        always = ("slots", "timeout", "max_calls", "max_lag", "lag_weights")
        unused |= {f"rollout.{x}": "no rollout.fn is set" for x in config.rollout if x not in always}
    if not config.rollout.max_lag:
        unused["rollout.lag_weights"] = "rollout.max_lag is 0"
    if config.source == "data" and not config.eval.samples:
        unused |= dict.fromkeys(("stop_ids", "eval.temperature"), "nothing is sampled")
    if config.lora.rank is None:
        unused |= dict.fromkeys(("lora.alpha", "lora.targets"), "lora.rank is not set")
    if callable(config.optimizer.learning_rate):
        unused |= dict.fromkeys(("optimizer.schedule", "optimizer.warmup_fraction"), "the learning rate is a schedule")
    for name, reason in (unused | _keys_env.unused(config)).items():
        if name not in KEYS or flat.get(name) != KEYS[name].default:
            raise UserError(f"{name} is set, but would have no effect: {reason}. Remove it.")
