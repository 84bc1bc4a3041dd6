"""What a config key accepts."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm.data import is_template
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import EXPORT_DTYPES, Scoring


@dataclasses.dataclass(frozen=True)
class Kind:
    expected: str
    accepts: Callable[[Any], bool]
    is_text: bool = False  # On the command line, such a value is never read as a number.


@dataclasses.dataclass(frozen=True)
class Key:
    default: Any  # A key whose default is None also accepts None.
    kind: Kind
    may_change: bool = False


def is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool) and math.isfinite(x)


def _is_int(x: Any) -> bool:
    return is_number(x) and isinstance(x, numbers.Integral)


def one_of(*choices: str) -> Kind:
    return Kind(" or ".join(choices), lambda x: isinstance(x, str) and x in choices, is_text=True)


FLAG = Kind("true or false", lambda x: isinstance(x, bool))
COUNT = Kind("a whole number of at least 1", lambda x: _is_int(x) and x >= 1)
LENGTH = Kind("a whole number of at least 2", lambda x: _is_int(x) and x >= 2)
NATURAL = Kind("a whole number from 0 to 2**31 - 1", lambda x: _is_int(x) and 0 <= x < 2**31)
AXIS = Kind("a whole number of at least 1, or -1", lambda x: _is_int(x) and (x >= 1 or x == -1))
POSITIVE = Kind("a number above 0", lambda x: is_number(x) and x > 0)
NOT_NEGATIVE = Kind("a number of at least 0", lambda x: is_number(x) and x >= 0)
SHARE = Kind("a number from 0 to 1", lambda x: is_number(x) and 0 <= x <= 1)
AMOUNT = Kind("a whole number of rows, or a share below 1", lambda x: COUNT.accepts(x) or (is_number(x) and 0 < x < 1))
RATE = Kind("a number of at least 0, or a schedule", lambda x: callable(x) or NOT_NEGATIVE.accepts(x))
WEIGHT = Kind("a number or a schedule", lambda x: callable(x) or is_number(x))
SECONDS = Kind("seconds above 0, or None", lambda x: x is None or (POSITIVE.accepts(x) and x < 1e8))
IDS = Kind("a list of token ids", lambda x: isinstance(x, list | tuple) and all(map(NATURAL.accepts, x)))
TEXT = Kind("text", lambda x: isinstance(x, str), is_text=True)
NAME = Kind("a name", lambda x: isinstance(x, str) and x.isidentifier(), is_text=True)
NAMES = Kind(
    "a list of names, or names with commas between them",
    lambda x: isinstance(x, str | list | tuple) and len(x) > 0 and all(isinstance(name, str) for name in x),
    is_text=True,
)
MODEL = Kind("a folder or a hub name", lambda x: isinstance(x, str | os.PathLike) and x != "", is_text=True)
DATA = Kind(
    "a file, a glob, hf:NAME, tfds:NAME or a list of rows",
    lambda x: isinstance(x, os.PathLike | Iterable) and not isinstance(x, Mapping),
    is_text=True,
)
FUNCTION = Kind("FILE.py:NAME, module:NAME or a function", lambda x: isinstance(x, str) or callable(x), is_text=True)


_TEMPLATE = Kind("text with {prompt} and {score} in it", is_template, is_text=True)
_FOLDER = Kind("a folder, run or off", lambda x: isinstance(x, str | os.PathLike) and x != "", is_text=True)

_DATA_KEYS = {
    "data.chat": Key(None, FLAG),
    "data.drop_ties": Key(True, FLAG),
    "data.keep_pair_order": Key(False, FLAG),
    # A run cannot in fact switch: the fingerprint of its rows would differ.
    "data.stream": Key(None, FLAG, may_change=True),
    "data.target_template": Key(None, _TEMPLATE),
    "reference_cache": Key(None, _FOLDER, may_change=True),
}
# `data.chat_template_kwargs.NAME` is the value of the chat template's variable NAME.
_TEMPLATE_KWARGS = "data.chat_template_kwargs."
_VARIABLE = Key(None, Kind("true, false, a number, text or a list", lambda x: isinstance(x, str | int | float | list)))


def template_key(name: str) -> Key | None:
    """The key of this name, if it sets a variable of the chat template."""
    is_variable = name.startswith(_TEMPLATE_KWARGS) and name.removeprefix(_TEMPLATE_KWARGS).isidentifier()
    return _VARIABLE if is_variable else None


def template_variables(data: Mapping[str, Any]) -> dict[str, Any]:
    """What the section `data` of a config sets in the chat template."""
    return {name: value for name, value in (data.get("chat_template_kwargs") or {}).items() if value is not None}


_SECONDS = Kind("above 0, or None", lambda x: x is None or POSITIVE.accepts(x))

_ENV_KEYS = {
    "env.fn": Key(None, Kind("FILE.py:NAME, module:NAME, a class or a factory", FUNCTION.accepts, is_text=True)),
    "env.max_turns": Key(10, COUNT),
    "env.timeout": Key(60.0, _SECONDS, may_change=True),
    "env.chat": Key(True, FLAG),
    "env.problems": Key(10_000, COUNT),
    "env.branch": Key(False, FLAG),
    "history": Key(None, COUNT),
}


def unused(config: ConfigDict) -> dict[str, str]:
    """The keys that would have no effect in this config, each with the reason."""
    if config.env.fn is None:
        names = [f"env.{name}" for name in config.env] + ["history"] * (config.source != "data")
        return dict.fromkeys(names, "no env.fn is set")
    if config.source == "data":
        return {"env.fn": "this method learns from the data's responses"}
    return {} if config.data.path is None else {"env.problems": "the rows of data.path are the problems"}


def _are_follow_ups(x: Any) -> bool:
    def is_list(x: Any, size: int | None = None) -> bool:
        return isinstance(x, list | tuple) and (len(x) == size if size else len(x) > 0)

    def are_texts(x: Any) -> bool:
        return is_list(x) and all(isinstance(text, str) and text for text in x)

    return x is True or (is_list(x) and all(is_list(pair, 2) and all(map(are_texts, pair)) for pair in x))


_TERMS = "reward.terms."
SEPARATOR = Kind("some text", lambda x: isinstance(x, str) and x != "", is_text=True)
MODEL_OPTIONS = {
    "label": Key(None, TEXT),
    "output": Key(None, one_of("probability", "log_probability", "logit", "lowest_probability")),
    "include_prompt": Key(True, FLAG),
    "step_separator": Key(None, SEPARATOR),
    "follow_ups": Key(None, Kind("true, or a list of pairs [positive texts, negative texts]", _are_follow_ups)),
    "rubric": Key(None, TEXT),
}
_TERM_KEYS = {"fn": Key(None, FUNCTION), "model": Key(None, MODEL), "spans": Key(None, FUNCTION), **MODEL_OPTIONS}
_REWARD_KEYS = {
    **{f"reward.{name}": key for name, key in _TERM_KEYS.items()},
    "reward.pairwise": Key(None, FUNCTION),
    "reward.answer": Key(None, FUNCTION),
    "reward.timeout": Key(600, SECONDS, may_change=True),
    "model.task": Key(None, one_of(Scoring.REWARD, Scoring.PREFERENCE, Scoring.PROCESS)),
    "model.rubric": Key(None, TEXT),
}
_TERM_KEYS["weight"] = Key(None, Kind("a number", is_number))
_SOURCES = ("fn", "model", "spans", "pairwise")  # A section has one of them.


def term_key(name: str) -> Key | None:
    """The key `reward.terms.NAME.KEY`."""
    term, _, rest = name.removeprefix(_TERMS).partition(".")
    return _TERM_KEYS.get(rest) if name.startswith(_TERMS) and term.isidentifier() else None


def neighbours(name: str) -> list[str]:
    """The keys of the term that `name` seems to be about."""
    term = name.removeprefix(_TERMS).partition(".")[0]
    return [f"{_TERMS}{term}.{key}" for key in _TERM_KEYS] if name.startswith(_TERMS) else []


def displaces(name: str, other: str) -> bool:
    """Whether setting `name` clears the recipe's `other`: another source of rewards, or an option of a model."""
    (section, _, key), (other_section, _, other_key) = name.rpartition("."), other.rpartition(".")
    if key not in _SOURCES or not (name.startswith("reward.") and other.startswith("reward.")):
        return False
    if section == other_section:
        return other_key in _SOURCES or (other_key in MODEL_OPTIONS and key != "model")
    return section == "reward" or (other_section == "reward" and other_key in (*_SOURCES, *MODEL_OPTIONS))


def sections(reward: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What each source of rewards sets to other than its default, by the name of its term or by the empty one."""
    given = {"": reward, **dict(sorted(reward.get("terms", {}).items()))}
    defaults = {name: key.default for name, key in _TERM_KEYS.items()} | {"pairwise": None}
    found = {
        name: {key: x[key] for key in defaults if key in x and x[key] != defaults[key]} for name, x in given.items()
    }
    if found[""].get("output") == "probability" and "model" not in found[""]:
        del found[""]["output"]  # As a run records it.
    return {name: x for name, x in found.items() if x}


def section_name(term: str) -> str:
    return _TERMS + term if term else "reward"


def sources(reward: Mapping[str, Any]) -> list[str]:
    """The keys that give rewards."""
    return [f"{section_name(term)}.{key}" for term, x in sections(reward).items() for key in _SOURCES if key in x]


def check(reward: Mapping[str, Any]) -> None:
    found = sections(reward)
    for term, settings in found.items():
        section, given = section_name(term), [key for key in _SOURCES if key in settings]
        if len(given) > 1:
            raise UserError(
                f"{section}.{given[0]} and {section}.{given[1]} are both set. Set one of them to None, or add them up "
                "as reward.terms.NAME."
            )
        for key in sorted(settings.keys() & MODEL_OPTIONS.keys()) if given != ["model"] else ():
            raise UserError(f"{section}.{key} is set, but would have no effect: no {section}.model is set. Remove it.")
        if not given:
            raise UserError(f"{section} has only a weight. Set {section}.fn, .model or .spans, or the weight to None.")
    if "" in found and len(found) > 1:
        raise UserError(
            f"{sources(reward)[0]} and reward.terms are both set. Make it one of the terms, or set it to None."
        )


_COUNT_OR_NONE = Kind(f"{COUNT.expected}, or None", lambda x: x is None or COUNT.accepts(x))

_SELECTION_KEYS = {
    "selection.priority.fn": Key(None, FUNCTION),
    "selection.priority.candidates": Key(1, COUNT),
    "selection.keep.fn": Key(None, FUNCTION),
    "selection.keep.rounds": Key(10, COUNT),
    "selection.pick.fn": Key(None, FUNCTION),
    "selection.pick.samples": Key(None, COUNT),
    "selection.replay.fn": Key(None, FUNCTION),
    "selection.replay.count": Key(8, COUNT),
    "selection.replay.capacity": Key(32, COUNT),
    "selection.replay.max_tokens": Key(50_000_000, _COUNT_OR_NONE, may_change=True),
    "segments.samples": Key(4, COUNT),
    "segments.interval": Key(5, COUNT),
    "segments.threshold": Key(0.9, SHARE),
}


KEYS = {
    "source": Key("data", NAME),
    "seed": Key(0, NATURAL),
    "steps": Key(None, COUNT, may_change=True),
    "epochs": Key(None, COUNT, may_change=True),
    "schedule_steps": Key(None, COUNT, may_change=True),
    "batch_size": Key(8, COUNT),
    "group_size": Key(1, Kind(f"{COUNT.expected}, or None", lambda x: x is None or COUNT.accepts(x))),
    "ref_samples": Key(8, COUNT),
    "auxiliary": Key(None, one_of("mismatched", "greedy", "reference", "mixture")),
    "mixture": Key(0.5, SHARE),
    "passes": Key(1, COUNT),
    "minibatches": Key(1, COUNT),
    "critic_warmup": Key(0, NATURAL),
    "max_length": Key(None, LENGTH),
    "max_new_tokens": Key(None, COUNT),
    "temperature": Key(1.0, Kind("above 0 (eval.temperature=0 evaluates greedily)", POSITIVE.accepts)),
    "stop_ids": Key(None, IDS),
    "step_separator": Key(None, Kind("some text", lambda x: isinstance(x, str) and x != "", is_text=True)),
    "compute_dtype": Key("bfloat16", one_of("bfloat16", "float32")),
    "export_dtype": Key("float32", one_of(*EXPORT_DTYPES), may_change=True),
    "checkpoint_every": Key(100, COUNT, may_change=True),
    "checkpoint_minutes": Key(15, NOT_NEGATIVE, may_change=True),
    "keep_checkpoints": Key(3, COUNT, may_change=True),
    "allow_changed_code": Key(False, FLAG, may_change=True),
    "no_gradient_steps": Key(20, NATURAL, may_change=True),
    "model.path": Key(None, MODEL),
    "model.remat": Key(None, FLAG, may_change=True),
    "lora.rank": Key(None, COUNT),
    "lora.alpha": Key(None, POSITIVE),
    "lora.targets": Key(None, NAMES),
    "data.path": Key(None, DATA),
    "data.shuffle": Key(True, FLAG),
    "mesh.data": Key(None, AXIS, may_change=True),
    "mesh.fsdp": Key(None, AXIS, may_change=True),
    "mesh.tensor": Key(None, AXIS, may_change=True),
    "microbatch.rows": Key(None, COUNT, may_change=True),
    "microbatch.length": Key(None, COUNT, may_change=True),
    "rollout.fn": Key(None, FUNCTION),
    "rollout.slots": Key(None, COUNT, may_change=True),
    "rollout.timeout": Key(600, SECONDS, may_change=True),
    "rollout.max_calls": Key(10_000, COUNT, may_change=True),
    "rollout.max_actions": Key(None, COUNT, may_change=True),
    "rollout.max_lag": Key(0, NATURAL),
    "rollout.lag_weights": Key(None, FLAG),
    "loss.fn": Key(None, FUNCTION),
    "optimizer.fn": Key(None, FUNCTION),
    "optimizer.learning_rate": Key(1e-5, RATE),
    "optimizer.schedule": Key("constant", one_of("constant", "linear", "cosine")),
    "optimizer.warmup_fraction": Key(0.0, SHARE),
    "optimizer.max_grad_norm": Key(1.0, Kind("above 0, or None", lambda x: x is None or POSITIVE.accepts(x))),
    "optimizer.by_layer": Key(True, FLAG),
    **_DATA_KEYS,
    **_REWARD_KEYS,
    **_ENV_KEYS,
    **_SELECTION_KEYS,
    "eval.path": Key(None, DATA),
    "eval.holdout": Key(None, AMOUNT),
    "eval.every": Key(100, COUNT, may_change=True),
    "eval.samples": Key(4, NATURAL, may_change=True),
    "eval.temperature": Key(None, NOT_NEGATIVE),
    "logging.progress": Key(True, FLAG, may_change=True),
    "logging.tensorboard": Key(True, FLAG, may_change=True),
    "logging.profile_step": Key(None, COUNT, may_change=True),
    "logging.wandb_project": Key(None, TEXT, may_change=True),
}
# The keys of `roles.NAME`. None means not set.
ROLE_KEYS = {
    "path": Key(None, MODEL),
    "trained": Key(None, FLAG),
    "follows": Key(None, NAME),
    "follow_rate": Key(None, SHARE),
    "copy_every": Key(None, COUNT),
    "momentum": Key(None, NOT_NEGATIVE),
    **{name: Key(None, key.kind) for name, key in KEYS.items() if name.startswith("optimizer.")},
}
# The keys of `streams.NAME`. It also has the sections of a method, as the top level does.
STREAM_KEYS = {
    "role": Key("policy", NAME),
    "weight": Key(1, WEIGHT),
    "every": Key(1, COUNT),
    "recipe": Key(None, Kind("a recipe's name or file", TEXT.accepts, is_text=True)),
}
METHOD_SECTIONS = ("loss", "stages", "metrics", "vocabulary")
# `data.columns.NAME` is the data's own name for the column NAME.
COLUMNS = "data.columns."
_COLUMN = Key(None, Kind("the name of a column", lambda x: isinstance(x, str) and x != "", is_text=True))
# Sections whose other keys are named by a function's signature, and are checked against it.
FUNCTION_SECTIONS = (*METHOD_SECTIONS, "optimizer", "selection", "env", "rollout")


def stream_prefix(stream: str) -> str:
    """What the keys of a stream begin with. Those of the default stream, whose name is empty, are at the top level."""
    return f"streams.{stream}." if stream else ""


def split_stream(name: str) -> tuple[str, str]:
    """The stream that a key belongs to, and the key within that stream."""
    section, *rest = name.split(".", 2)
    if section == "streams" and len(rest) == 2 and rest[0].isidentifier():
        return rest[0], rest[1]
    return "", name


def find_key(name: str) -> Key | None:
    """The key of this name, unless it is unknown or a function's signature names it."""
    stream, within = split_stream(name)
    if stream:
        return KEYS[within] if within == "loss.fn" else STREAM_KEYS.get(within)
    if key := template_key(name):
        return key
    section, *rest = name.split(".")
    if name.startswith(COLUMNS):
        return _COLUMN if name.removeprefix(COLUMNS).isidentifier() else None
    return ROLE_KEYS.get(".".join(rest[1:])) if section == "roles" else KEYS.get(name) or term_key(name)


def may_change(name: str) -> bool:
    """Whether a resumed run may have another value for this key."""
    return split_stream(name)[1].startswith("metrics.") or (name in KEYS and KEYS[name].may_change)
