"""Builds a search or a guide from its name and its `--search.KEY` or `--guide.KEY` flags."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from jaxrl_lm import search
from jaxrl_lm.config import load_function, parse_value
from jaxrl_lm.errors import UserError, did_you_mean

_CHOICES: dict[str, dict[str, Any]] = {
    "search": {"best_of_n": search.BestOfN, "beam": search.Beam, "value_beam": search.ValueBeam, "mcts": search.MCTS},
    "guide": {
        "vas": search.VAS,
        "ilql": search.ILQL,
        "grounded": search.Grounded,
        "mixture": search.Mixture,
        "deal": search.DeAL,
        "rmod": search.RMOD,
    },
}


def build(kind: str, name: str | None, settings: Mapping[str, str]) -> Any:
    """`kind` is `search` or `guide`. A guide may also be the user's function, whose keyword parameters are its keys."""
    choices = _CHOICES[kind]
    if name is None:
        for key in settings:
            raise UserError(f"--{kind}.{key} needs --{kind}, which is one of: {', '.join(choices)}.")
        return None
    if name not in choices and not (kind == "guide" and ":" in name):
        raise UserError(f"There is no {kind} {name!r}.{did_you_mean(name, choices)} Give one of: {', '.join(choices)}.")
    target = choices.get(name) or load_function(name, "--guide")
    is_class = dataclasses.is_dataclass(target)
    known = {key: p for key, p in inspect.signature(target).parameters.items() if is_class or p.kind is p.KEYWORD_ONLY}
    for key in settings.keys() - known.keys():
        raise UserError(f"{name} has no setting {key}.{did_you_mean(key, known)} It has: {', '.join(known) or 'none'}.")
    for key in (key for key, p in known.items() if p.default is p.empty and key not in settings):
        raise UserError(f"{name} needs --{kind}.{key}=...")
    values = {key: _value(f"--{kind}.{key}", text) for key, text in settings.items()}
    return target(**values) if is_class else functools.partial(target, **values)


def _value(flag: str, text: str) -> Any:
    if flag.endswith(".fn"):
        return load_function(text, flag)
    return parse_value("step_separator" if flag.endswith(".separator") else flag, text)
