"""Checks the arguments of `evaluate`, and fills in what a run supplies."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm.api._arguments import check
from jaxrl_lm.api._decoding import DecodingOptions, read_prompts
from jaxrl_lm.api._past_run import TRAINING_ONLY, PastRun
from jaxrl_lm.api._raters import as_list
from jaxrl_lm.config import COUNT, LENGTH, flatten, resolve, sections
from jaxrl_lm.data import Table, read_table
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.files import as_path, check_bucket, is_remote
from jaxrl_lm.judges import default_output
from jaxrl_lm.models import Scoring
from jaxrl_lm.runtime import Model
from jaxrl_lm.search import Beam, DeAL
from jaxrl_lm.training import SHOWN_TOKENS, choose_lengths, use_of_model

_PROBLEMS = 64
Section = str | Callable[..., Any] | Mapping[str, Any] | None


def judging_config(past: PastRun | None, history: int | None, **parts: Section) -> ConfigDict:
    """The keys of the reward and the environment, checked as a run's are."""
    given = {name: x if isinstance(x, Mapping) else {"fn": x} for name, x in parts.items() if x is not None}
    given = flatten(given | ({} if history is None else {"history": history}))
    base = {"source": "policy", "model.path": "unused", "data.path": "unused"}
    if keys := sorted(given.keys() & TRAINING_ONLY):
        raise UserError(f"{keys[0]} is only for training. The number of problems is limit.")
    if past:
        base |= past.judging(in_environment=bool(given.get("env.fn", past.config.env.fn)))
    config = resolve(base, given)
    if past:
        past.check_unchanged(config, given)
    return config


def choose_decoding(past: PastRun | None, given: Mapping[str, Any], config: ConfigDict) -> DecodingOptions:
    known = [field.name for field in dataclasses.fields(DecodingOptions)]
    if unknown := sorted(given.keys() - set(known)):
        raise UserError(f"evaluate has no argument {unknown[0]}.{did_you_mean(unknown[0], known)}")
    how = DecodingOptions(**_run_decoding(past) | {name: x for name, x in given.items() if x is not None})
    if past and given.get("max_new_tokens") and not given.get("max_length") and not config.env.fn:
        how = dataclasses.replace(how, max_length=None)  # The run's limit would take the difference from the prompt.
    check(COUNT, samples=how.samples)
    if how.samples > 1 and (how.temperature == 0 or isinstance(how.search, Beam) or isinstance(how.guide, DeAL)):
        raise UserError("Greedy decoding, beam search and DeAL give the same response each time, so samples must be 1.")
    return how


def _run_decoding(past: PastRun | None) -> dict[str, Any]:
    """A run's settings, less the lengths of one that only sampled for its report."""
    if past is None:
        return {}
    config = past.config
    if config.source == "data" and config.max_new_tokens == min(config.max_length // 2, SHOWN_TOKENS):
        return {key: x for key, x in past.decoding.items() if key not in ("max_new_tokens", "max_length")}
    return past.decoding


def with_room_to_answer(
    how: DecodingOptions, past: PastRun | None, given: Mapping[str, Any], model: Model, config: ConfigDict
) -> DecodingOptions:
    """Fills in the default lengths, which depend on the model's context."""
    if given.get("max_new_tokens") is not None or "max_new_tokens" in _run_decoding(past):
        return how
    check(LENGTH, max_length=how.max_length)
    limit, max_new_tokens = choose_lengths(model, how.max_length, None)
    max_length = limit if config.env.fn else how.max_length
    return dataclasses.replace(how, max_new_tokens=max_new_tokens, max_length=max_length)


def bounded_rewards(config: ConfigDict) -> dict[str, bool]:
    """For each metric that is one reward model's score, whether that is a probability."""
    bounded = {}
    for term, settings in sections(config.reward).items():
        if "model" in settings:
            is_classifier = use_of_model(term, settings) == Scoring.REWARD
            output = settings.get("output") or (default_output(settings["model"]) if is_classifier else None)
            bounded[f"reward/{term}" if term else "reward"] = is_classifier and output == "probability"
    return ({"reward": False} if bounded else {}) | bounded


def choose_ks(k: Any, samples: int) -> list[int]:
    ks = as_list(k) or [*(1 << i for i in range(int(samples).bit_length())), samples]
    if not all(COUNT.accepts(x) and x <= samples for x in ks):
        raise UserError(f"Each k must be a whole number from 1 to samples={samples}, but k is {k!r}.")
    return sorted(set(ks))


def read_rows(
    data: Any, past: PastRun | None, columns: Any, chat: bool | None, config: ConfigDict, limit: int | None
) -> Table:
    if chat and config.env.fn:
        raise UserError("chat would have no effect on an environment. Its key is env.chat.")
    if past and config.env.fn and not past.config.env.fn:
        past = None  # Its rows are logged episodes, and not the environment's problems.
    held_out = past.held_out_path() if past and data is None else None
    data, columns = held_out or data, past.columns if past and columns is None else columns
    if data is None and not config.env.fn:
        raise UserError("Give the data with the prompts, or an environment.")
    if data is None:
        data = [{"seed": i} for i in range(limit or _PROBLEMS)]
    if config.env.fn:
        table = read_table(data, "problems", columns, needs_prompt=False)
    else:
        table = read_prompts(data, columns, chat)
    table = past.held_out(table) if past and held_out else table
    table.rows = table.rows[:limit]
    return table


def writable(out: str | os.PathLike[str] | None, table: Table) -> Path | None:
    if out is None:
        return None
    path = as_path(out)
    if is_remote(path):
        check_bucket(path)
        if str(path) in (part.name for part in table.sources):
            raise UserError(f"The samples cannot be written to {out}, which is the data. Name a new file.")
        return path
    if path.is_dir() or path.resolve() in (Path(part.name).expanduser().resolve() for part in table.sources):
        raise UserError(f"The samples cannot be written to {out}, which is a folder or the data. Name a new file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"The samples cannot be written to {out}: its folder is read-only. Name another file.")
    return path
