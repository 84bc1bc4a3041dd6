"""Lays out a stream's batch for the devices: its minibatches, and the rows into which each is packed."""

from collections.abc import Sequence

import numpy as np

from jaxrl_lm.rollouts import Shape
from jaxrl_lm.runtime import Packed, TrajectoryGroup, pack
from jaxrl_lm.training._binding import Arrays
from jaxrl_lm.training._plan import Plan


def spread(groups: Sequence[TrajectoryGroup], arrays: Arrays, minibatches: int) -> tuple[list[TrajectoryGroup], Arrays]:
    """A batch with its filler groups moved, so that the minibatches get equal shares of the real ones, in order."""
    is_real = arrays["mask"].any((1, 2))
    filler = iter(np.flatnonzero(~is_real).tolist())
    order: list[int] = []
    for share in np.array_split(np.flatnonzero(is_real), minibatches):
        order += share.tolist()
        order += [next(filler) for _ in range(len(is_real) // minibatches - len(share))]
    if order != sorted(order):
        arrays = {name: x[order] for name, x in arrays.items()}
    return [groups[b] if is_real[b] else TrajectoryGroup([0]) for b in order], dict(arrays)


def pack_minibatches(plan: Plan, groups: Sequence[TrajectoryGroup], shape: Shape) -> list[Packed]:
    """Packs each minibatch of a batch whose arrays have this `shape`."""
    parts = plan.config.minibatches
    return pack_in_parts(plan, groups, (shape[0] // parts, shape[1], shape[2]), parts)


def pack_in_parts(plan: Plan, groups: Sequence[TrajectoryGroup], shape: Shape, parts: int) -> list[Packed]:
    """Packs the groups in their order, as so many `parts` of this `shape`."""
    size = shape[0]
    return [pack(groups[i * size : (i + 1) * size], shape, plan.buckets, plan.policy.mesh) for i in range(parts)]
