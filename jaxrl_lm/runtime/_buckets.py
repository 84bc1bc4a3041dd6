"""Chooses the few microbatch shapes of a run. Nothing but its config, data and devices has a say."""

import functools
from collections.abc import Callable, Iterable, Sequence
from statistics import median_low

from jax.sharding import Mesh

from jaxrl_lm.runtime._episodes import TrajectoryGroup
from jaxrl_lm.runtime._filling import Buckets, fill_microbatches
from jaxrl_lm.runtime._mesh import on_cpu, round_up, row_shards
from jaxrl_lm.runtime._packing import Bucket
from jaxrl_lm.runtime._trees import Outline, find_paths, outline

# Each of these is by whether the devices are CPUs. A CPU is busy with a few hundred tokens, has no tiles to fill, and
# takes as long to compile a shape as to run several steps. An accelerator needs thousands of tokens.
_TOKENS = {True: 768, False: 4096}  # On a device, by default.
_FEWEST_TOKENS = {True: 128, False: 512}  # Below that, a smaller microbatch is hardly faster.
_STEP = {True: 32, False: 128}  # Lengths are multiples of this.
_LEAST_SAVING = {True: 0.4, False: 1 / 32}

# In the cost of a microbatch on a CPU, counted in tokens: the row length at which attention costs as much as all else,
# and the fixed cost of reading the weights and adding to the gradient.
_ATTENTION_LENGTH = 2048
_OVERHEAD = 64
_SHAPE_COST = 0.1  # The share of a run's cost that each further shape must save.
_FULL_ROW = 4  # An accelerator's rows need be no longer than this many of the longest paths to be well filled.


def largest_tree(groups: Iterable[TrajectoryGroup]) -> int:
    return max((outline(group).size for group in groups), default=0) or 1


def longest_path(groups: Iterable[TrajectoryGroup]) -> int:
    """The shortest row into which the groups can be packed."""
    return max((path.size for group in groups for path in find_paths(group)[0]), default=1)


def choose_buckets(
    typical: Callable[[], Iterable[Sequence[TrajectoryGroup]]],
    mesh: Mesh,
    *,
    longest: int,
    episodes: int,
    max_length: int,
    tokens: int | None = None,
    rows: int | None = None,
    length: int | None = None,
) -> Buckets:
    """The shapes of a run.

    Args:
      typical: gives a few minibatches. On a CPU, the usual shape is the one in which they cost least.
      mesh: the devices.
      longest: the longest path that the run can meet.
      episodes: how many a minibatch has.
      max_length: on a CPU, a tree of up to this many tokens may take a longer row, in order to stay whole.
      tokens: the most on a device, unless one path is longer.
      rows: fixes the usual number of rows on a device.
      length: fixes the length of every row that can hold its paths.
    """
    is_cpu, shards = on_cpu(mesh), row_shards(mesh)
    tokens, step = tokens or _TOKENS[is_cpu], _STEP[is_cpu]
    # No length stops just short of another, as both would be compiled.
    whole_up_to = 0 if length else round_up(max_length if is_cpu and longest * 5 // 4 < max_length else longest, step)

    def around(usual: Bucket) -> Buckets:
        top = max(round_up(longest, step) if longest > usual.length else 0, whole_up_to)
        doubled = (usual.length << k for k in range(1, top.bit_length()))
        lengths = {x for x in doubled if x * 5 // 4 < top} | {round_up(longest, step), top}
        longer = tuple(sorted(x for x in lengths if usual.length < x <= top))
        smaller = _halves(usual, shards, is_cpu, keeps_rows=bool(rows), keeps_length=bool(length))
        return Buckets(usual, shards, longer, whole_up_to, smaller, _LEAST_SAVING[is_cpu])

    if rows and length:
        return around(Bucket(rows * shards, length))
    if not is_cpu:
        tokens = min(tokens, round_up(longest * (episodes // shards + 1), step))
        count = max(tokens // (length or max(_FULL_ROW * longest, _TOKENS[False])), 1)
        # Fewer rows than that keep their length, so that they take less memory.
        share = max(tokens // max(count, rows or 1) // step, 1) * step
        return around(Bucket((rows or count) * shards, length or share))

    batches = [list(map(outline, groups)) for groups in typical()]
    paths = [max(path.size for path in x.paths) for batch in batches for x in batch if x.paths]
    most = max(tokens // (rows or 1) // step, 1) * step
    lengths = [length] if length else range(min(round_up(median_low(paths or [1]), step), most), most + 1, step)
    counts = {size: [rows] if rows else range(1, max(tokens // size, 1) + 1) for size in lengths}
    choices = (around(Bucket(count * shards, size)) for size in lengths for count in counts[size])
    return min(choices, key=functools.partial(_cost_on_cpu, batches, longest))


def _halves(usual: Bucket, shards: int, is_cpu: bool, keeps_rows: bool, keeps_length: bool) -> tuple[Bucket, ...]:
    """Shapes with half the tokens, a quarter and so on: first with fewer rows, and then with shorter ones."""
    found: list[Bucket] = []
    rows, length = usual.rows // shards, usual.length
    while rows * length >= 2 * _FEWEST_TOKENS[is_cpu]:
        if rows > 1 and not keeps_rows:
            rows = (rows + 1) // 2
        elif length > _STEP[is_cpu] and not keeps_length:
            length = round_up(length // 2, _STEP[is_cpu])
        else:
            break
        found.append(Bucket(rows * shards, length))
    return tuple(found)


def _cost_on_cpu(batches: Sequence[Sequence[Outline]], longest: int, buckets: Buckets) -> float:
    total, shapes = 0.0, {buckets.usual, buckets.holding(longest)}
    for batch in batches:
        for bucket in (x.bucket for x in fill_microbatches(batch, buckets)):
            total += bucket.tokens / buckets.shards * (1 + bucket.length / _ATTENTION_LENGTH) + _OVERHEAD
            shapes.add(bucket)
    return total * (1 + _SHAPE_COST * (len(shapes) - 1))
