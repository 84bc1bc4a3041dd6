"""Binds and checks the functions under `selection`, for the programs that call them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm.config import KEYS
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.mdp import of_kind
from jaxrl_lm.rollouts import Episode, Row, Shape, shape_of, to_arrays
from jaxrl_lm.training._binding import Arrays, Bound, bind

_PARTS = ("priority", "keep", "pick", "replay")
REPLAYED_ARRAYS = ("mask", "turn", "reward", "sampler_logp")  # What a replay rule sees of stored episodes.


def bind_selection(config: ConfigDict) -> dict[str, Bound]:
    """By part, for the parts that have a function."""
    bound = {}
    for part, settings in config.selection.to_dict().items():
        section = f"selection.{part}"
        if part not in _PARTS:
            raise UserError(f"Unknown config key {section}.{did_you_mean(part, _PARTS)} Use: {', '.join(_PARTS)}.")
        fixed = {key: KEYS[name].default for key in settings if (name := f"{section}.{key}") in KEYS}
        if settings["fn"] is not None:
            bound[part] = bind(section, {key: x for key, x in settings.items() if key == "fn" or key not in fixed})
            if any(
                map(callable, (x for key, x in bound[part].values.items() if not callable(bound[part].defaults[key])))
            ):
                raise UserError(f"The hyperparameters of {section} cannot be schedules.")
        elif given := [key for key, x in settings.items() if x != fixed.get(key)]:
            raise UserError(f"{section}.{given[0]} is set, but would have no effect: {section}.fn is not. Remove it.")
    if config.source == "data" and (part := min(bound.keys() - {"priority"}, default="")):
        raise UserError(f"selection.{part} chooses among samples. Set --config.source=policy, or its fn to None.")
    return bound


class _Compiled:
    """A rule that has been checked, on arrays like `example`, to give `shape` in a dtype of this `kind`."""

    def __init__(self, rule: Bound, example: Arrays, shape: tuple[int, ...], kind: Any, **static: int) -> None:
        example = example | {"key": jax.random.key(0)}
        rule.check_inputs({*example, *static}, {*example, *static})
        self._rule, self._taken = rule, rule.inputs.keys() & example.keys()
        self._jitted = jax.jit(lambda arrays: rule(arrays | static | {"step": 0}))
        result = jax.eval_shape(self._jitted, {name: example[name] for name in self._taken})
        if getattr(result, "shape", None) != shape or not jnp.issubdtype(result.dtype, kind):
            raise UserError(f"{rule} must return an array of the shape {list(shape)} and of {kind.__name__} values.")

    def __str__(self) -> str:
        return str(self._rule)

    def _apply(self, arrays: Arrays, rng: np.random.Generator) -> np.ndarray:
        arrays = arrays | {"key": jax.random.key(rng.integers(2**31))}
        return np.asarray(self._jitted({name: arrays[name] for name in self._taken}))


class Priority(_Compiled):
    """`selection.priority`, for up to `size` rows at a time. `memory` has the shapes of the stages' states."""

    def __init__(self, rule: Bound, memory: Mapping[str, Any], size: int) -> None:
        super().__init__(rule, {**memory, "prompt_id": np.zeros(size, np.int32)}, (size,), jnp.floating)
        self._size = size

    def __call__(self, rows: Sequence[Row], memory: Mapping[str, Any], rng: np.random.Generator) -> np.ndarray:
        ids = np.full(self._size, -1, np.int32)
        ids[: len(rows)] = [row.id for row in rows]
        priorities = self._apply({**memory, "prompt_id": ids}, rng)[: len(rows)]
        if np.isnan(priorities).any():
            raise UserError(f"{self} returned NaN. Return minus infinity to pass over a prompt.")
        return priorities


class Keep(_Compiled):
    """`selection.keep`, which sees auxiliary episodes as filler. `blank` is a batch of filler."""

    def __init__(self, rule: Bound, blank: Arrays) -> None:
        super().__init__(rule, blank, blank["mask"].shape[:1], jnp.bool)
        self._blank = blank

    def __call__(self, groups: Sequence[Sequence[Episode]], rng: np.random.Generator) -> np.ndarray:
        arrays = _padded(groups, self._blank)
        return self._apply(arrays | {"mask": of_kind(arrays["mask"], arrays.get("kind"))}, rng)


class Choice(_Compiled):
    """`selection.pick` or `selection.replay`: the indices of `count` episodes of each group."""

    def __init__(self, rule: Bound, blank: Arrays, count: int) -> None:
        super().__init__(rule, blank, (len(blank["mask"]), count), jnp.integer, count=count)
        self._blank = blank

    def __call__(self, groups: Sequence[Sequence[Episode]], rng: np.random.Generator) -> np.ndarray:
        arrays = _padded(groups, self._blank)
        order, size = self._apply(arrays, rng), arrays["mask"].shape[1]
        if order.min() < 0 or order.max() >= size:
            raise UserError(f"{self} must return indices from 0 to {size - 1}.")
        return order


def _padded(groups: Sequence[Sequence[Episode]], blank: Arrays) -> Arrays:
    shape = grown(blank["mask"].shape, shape_of(groups))
    return (blank if shape == blank["mask"].shape else {}) | to_arrays(groups, shape)


def grown(shape: Shape, needed: Shape) -> Shape:
    """`shape`, with each axis doubled until it holds `needed`. A run thus has few shapes."""
    first, second, third = (
        size << (max(least - 1, 0) // size).bit_length() for size, least in zip(shape, needed, strict=True)
    )
    return first, second, third


def check_replay(settings: ConfigDict, blank: Arrays, wanted: Collection[str]) -> None:
    if settings.capacity < settings.count:
        raise UserError(f"selection.replay.capacity must be at least selection.replay.count={settings.count}.")
    if "reward" not in blank:
        raise UserError("selection.replay stores episodes with their rewards, so it needs a reward.")
    lost = (blank.keys() & set(wanted)) - {*REPLAYED_ARRAYS, "action", "terminated", "kind", "ref_rewards"}
    if lost:
        raise UserError(f"This method takes {min(lost)}, which selection.replay does not store. Remove one of the two.")
