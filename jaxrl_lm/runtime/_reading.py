"""Reads a model outside the gradient: groups of trajectories in, their readouts on the host out.

A readout's last bits depend on the shape of its program and on its place in its row. So each call is packed into rows
of its own, in a shape that follows from that call alone, and a device reads one row at a time. Calls share only
microbatches, and no call's numbers depend on the others.
"""

import collections
import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.runtime._episodes import Trajectory, TrajectoryGroup
from jaxrl_lm.runtime._filling import fill_rows
from jaxrl_lm.runtime._mesh import power_of_two, row_shards
from jaxrl_lm.runtime._model import Model
from jaxrl_lm.runtime._packing import (
    ActionIndex,
    Bucket,
    Row,
    TableShape,
    build_batch,
    place_index,
    starts,
    table_shape,
)
from jaxrl_lm.runtime._readouts import check_readouts, outermost_readouts
from jaxrl_lm.runtime._trees import locate, outline, token_ids

_SHORTEST_ROW = 64
_FULL_ROW = 256  # A call with more tokens takes several rows, unless its paths need longer ones.

Reading = list[list[dict[str, np.ndarray]]]  # Of one call: by group, by trajectory and by name.


def read_groups(
    model: Model, calls: Sequence[Sequence[TrajectoryGroup]], names: Sequence[str], temperature: float = 1.0
) -> list[Reading]:
    """For each call, each of its groups and each trajectory: the named readouts, one entry per action.

    All hosts call it together, with the same arguments. A call's numbers are the same bit for bit in any company.
    """
    check_readouts(model.params, names, temperature)
    readings = [[[_blank(model, x, names) for x in group.trajectories] for group in call] for call in calls]
    waiting: dict[tuple[Bucket, TableShape], list[tuple[Row, Reading]]] = collections.defaultdict(list)

    def read_waiting(bucket: Bucket, table: TableShape) -> None:
        rows, targets = zip(*waiting.pop((bucket, table)), strict=True)
        batch = build_batch(model.mesh, rows, bucket, _every_token(model.mesh, bucket), table=table)
        program = outermost_readouts(model.mesh)
        arrays = program(model.decoder, model.mesh, model.params, batch, tuple(sorted(set(names))), float(temperature))
        arrays = jax.device_get(arrays)
        for r, (row, reading) in enumerate(zip(rows, targets, strict=True)):
            _store(reading, row, {name: x[r, 0] for name, x in arrays.items()})

    for call, reading in zip(calls, readings, strict=True):
        bucket, rows = _pack_call(model, call if "value_ahead" in names else _without_next_states(call))
        shape = bucket, table_shape(rows)
        for row in rows:
            waiting[shape].append((row, reading))
            if len(waiting[shape]) == bucket.rows:
                read_waiting(*shape)
    for shape in list(waiting):
        read_waiting(*shape)
    return readings


def reading_bucket(mesh: Mesh, longest: int, tokens: int) -> Bucket:
    """The microbatch for a call of `tokens` tokens, counting shared ones once, whose longest path has `longest`.

    Powers of two keep the number of programs small. Room beside the longest path lets others share its start.
    """
    length = min(tokens, max(longest * 5 // 4, _FULL_ROW))
    return Bucket(row_shards(mesh), power_of_two(length, _SHORTEST_ROW))


def _pack_call(model: Model, groups: Sequence[TrajectoryGroup]) -> tuple[Bucket, list[Row]]:
    """The shape and the rows of one call. Refuses what the model cannot read."""
    config = model.decoder.config
    outlines = list(map(outline, groups))
    paths = [path for x in outlines for path in x.paths]
    for ids in (x for path in paths for x in (path.ids, path.next_state) if x is not None):
        if len(ids) > config.context_length:
            raise UserError(
                f"An episode has {len(ids)} tokens, more than the model's context of {config.context_length}."
            )
        if (highest := token_ids(ids).max()) >= config.vocab_size:
            raise UserError(f"Token ids must be from 0 to {config.vocab_size - 1}, not {highest}.")
    bucket = reading_bucket(model.mesh, max((x.size for x in paths), default=1), sum(x.size for x in outlines))
    return bucket, fill_rows(outlines, bucket.length)


def _every_token(mesh: Mesh, bucket: Bucket) -> ActionIndex:
    """The index with which the readouts are `[R, 1, L]`, by token, whatever the groups."""
    places = np.arange(bucket.tokens, dtype=np.int32).reshape(bucket.rows, bucket.length)
    return place_index(ActionIndex(places, places[:, -1], (bucket.rows, 1, bucket.length)), mesh)


def _without_next_states(groups: Sequence[TrajectoryGroup]) -> list[TrajectoryGroup]:
    return [
        TrajectoryGroup(group.prompt, [dataclasses.replace(x, next_state=()) for x in group.trajectories])
        for group in groups
    ]


def _blank(model: Model, trajectory: Trajectory, names: Sequence[str]) -> dict[str, np.ndarray]:
    count, width = np.count_nonzero(trajectory.is_action), model.decoder.config.width
    return {name: np.zeros((count, width) if name == "hidden" else count, np.float32) for name in names}


def _store(reading: Reading, row: Row, by_token: dict[str, np.ndarray]) -> None:
    """Copies the readouts of a row to the trajectories whose actions are in it."""
    for start, piece in starts(row):
        for path, nodes, ahead in locate(piece):
            for name, values in by_token.items():
                own = np.append(nodes[:-1], ahead) if name == "value_ahead" else nodes
                reading[piece.group][path.episode][name][path.steps.start : path.steps.stop] = values[start + own]
