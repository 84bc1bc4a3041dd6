"""Turns programs' results and state into bytes and back, for other hosts and for checkpoints. Nothing is pickled.

Checkpoints hold these bytes, so a change to the fields of the classes in `_RECORDS` needs a migration.
"""

import collections
import dataclasses
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import decode, encode
from jaxrl_lm.rollouts._episode import Episode, Group, Score
from jaxrl_lm.rollouts._row import RoleTokenizer, Row
from jaxrl_lm.runtime import Trajectory

_RECORDS: dict[str, Any] = {"episode": Episode, "row": Row, "score": Score, "trajectory": Trajectory}
_FIELDS = {record: [field.name for field in dataclasses.fields(record)] for record in _RECORDS.values()}
_KINDS = {record: kind for kind, record in _RECORDS.items()}
# The fields that hold more than plain data.
_NESTED = ("_codec", "row", "_trajectory", "_score", "_episodes", "_other")
_REPETITIVE = ("turns", "_rewards")  # Arrays that are mostly long runs of one number.


def check_is_plain(value: Any) -> None:
    """Refuses a dictionary that would lose its behaviour in a checkpoint."""
    if isinstance(value, collections.Counter | collections.defaultdict):
        raise UserError(f"A {type(value).__name__} cannot be stored. Use a plain dictionary, with get or setdefault.")


def raw_items(mapping: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The items of a dictionary. A draft of the state gives them without counting them as read."""
    return ((key, dict.__getitem__(mapping, key)) for key in mapping)


def to_bytes(value: Any) -> bytes:
    """Encodes numbers, text, arrays, rows and episodes, in lists, tuples, sets and dictionaries."""
    rows: dict[int, int] = {}  # Many episodes share a row, which is written once.
    records: list[Any] = []
    prompts: dict[Any, tuple[int, Any, np.ndarray]] = {}  # So is a prompt. Each has its number, text and ids.

    def plain(x: Any) -> Any:
        """Each container becomes a pair of its kind and its contents."""
        if type(x) in _KINDS and not isinstance(x, Row):
            return _KINDS[type(x)], fields(x)
        if x is None or isinstance(x, str | bytes | int | float):
            return x
        if isinstance(x, np.ndarray | jax.Array) and x.dtype.kind in "biuf":
            return x
        if isinstance(x, RoleTokenizer):
            return "codec", x.role
        if isinstance(x, Row):
            if id(x) not in rows:
                records.append(fields(x))
                rows[id(x)] = len(records) - 1
            return "row", rows[id(x)]
        if isinstance(x, numbers.Real | np.bool_):
            return x
        if isinstance(x, Group):
            return "group", ([plain(item) for item in x], x.ordered, x.arrays)
        if isinstance(x, dict):
            check_is_plain(x)
            return "dict", [(plain(key), plain(item)) for key, item in raw_items(x)]
        if isinstance(x, set | frozenset):
            return "set", sorted(map(plain, x), key=repr)
        if isinstance(x, list | tuple):
            return "list" if isinstance(x, list) else "tuple", [plain(item) for item in x]
        raise UserError(
            f"A {type(x).__name__} cannot be stored or sent to another host. Use numbers, text, arrays, rows and "
            "episodes, in lists, tuples, sets and dictionaries."
        )

    def fields(record: Any) -> dict[str, Any]:
        values = {name: getattr(record, name) for name in _FIELDS[type(record)]}
        if isinstance(record, Episode):
            text, ids = values["_prompt"], values.pop("_prompt_ids")
            if (key := (repr(text), ids)) not in prompts:
                prompts[key] = len(prompts), text, np.array(ids, np.int32)
            values["_prompt"] = prompts[key][0]
        for name in filter(values.__contains__, _NESTED):
            values[name] = plain(values[name])
        for name in filter(values.__contains__, _REPETITIVE):
            values[name] = run_length_encode(values[name]) if isinstance(values[name], np.ndarray) else values[name]
        return values

    contents = plain(value)
    return encode([contents, records, *(x[1:] for x in prompts.values())])


def from_bytes(data: bytes, codecs: Mapping[str, RoleTokenizer]) -> Any:
    """The inverse of `to_bytes`. `codecs` are by role."""
    value, records, *listed = decode(data)
    prompts = [(text, tuple(ids.tolist())) for text, ids in listed]
    rows: list[Row] = []

    def restore(x: Any) -> Any:
        if not isinstance(x, tuple):
            return x
        kind, contents = x
        if kind == "codec":
            return codecs[contents]
        if kind == "row":
            return rows[contents]
        if kind in _RECORDS:
            return build(kind, contents)
        if kind == "group":
            episodes, ordered, arrays = contents
            return Group(map(restore, episodes), ordered=ordered, **arrays)
        if kind == "dict":
            return {restore(key): restore(item) for key, item in contents}
        return {"list": list, "tuple": tuple, "set": set}[kind](map(restore, contents))

    def build(kind: str, values: dict[str, Any]) -> Any:
        for name in filter(values.__contains__, _NESTED):
            values[name] = restore(values[name])
        for name in filter(values.__contains__, _REPETITIVE):
            values[name] = run_length_decode(values[name]) if isinstance(values[name], dict) else values[name]
        if kind == "episode" and "_prompt_ids" in values:
            values |= _tuples_as_arrays(values)
        elif kind == "episode":
            values["_prompt"], values["_prompt_ids"] = prompts[values["_prompt"]]
        return _RECORDS[kind](**values)

    for fields in records:
        rows.append(build("row", fields))
    return restore(value)


def _tuples_as_arrays(episode: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an episode that was stored with its own prompt, and with tuples for its numbers."""

    def convert(x: Any) -> Any:
        return np.array(x) if isinstance(x, tuple) else x

    arrays = {name: convert(x) for name, x in episode["_arrays"].items()}
    return {"_logp": convert(episode["_logp"]), "_rewards": convert(episode["_rewards"]), "_arrays": arrays}


def run_length_encode(array: np.ndarray) -> Any:
    """A vector as its runs of equal numbers, unless that would be longer."""
    bits = array.view(f"u{array.itemsize}")
    ends = (bits[1:] != bits[:-1]).nonzero()[0]
    if 4 * len(ends) + 4 > len(array):
        return array
    bounds = [0, *(ends + 1).tolist(), len(array)]
    return {"dtype": array.dtype.str, "values": array[bounds[:-1]].tolist(), "bounds": bounds}


def run_length_decode(runs: Any) -> np.ndarray:
    """The inverse of `as_runs`."""
    if isinstance(runs, np.ndarray):
        return runs
    counts = [end - start for start, end in itertools.pairwise(runs["bounds"])]
    return np.array(runs["values"], runs["dtype"]).repeat(counts)
