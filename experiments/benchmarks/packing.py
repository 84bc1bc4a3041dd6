"""The host's time and memory for packing, at one size and at ten times it, and how much padding it makes.

No model runs: only its config and tokenizer are read. A pod is simulated by CPU devices, of which one host's get their
rows. Times are CPU seconds, the median of three runs. Memory is the peak that Python and NumPy allocate in a fourth,
including the parts of arrays that belong to other hosts and are never written.
"""

import argparse
import contextlib
import datetime
import gc
import statistics
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
import workload
from jax.sharding import Mesh
from workload import DPO, GRPO

import jaxrl_lm
from jaxrl_lm.config import resolve
from jaxrl_lm.runtime import Packed, Trajectory, TrajectoryGroup, _cpu, _microbatches, _packing, pack
from jaxrl_lm.training import Setup, set_up

DEVICES = 256
PASSES = 2  # The reference's and the gradient's. Each builds the microbatches anew.


def sampled(rng: np.random.Generator, prompt: Sequence[int], size: int, lengths: tuple[int, int]) -> TrajectoryGroup:
    samples = (rng.integers(0, 49152, n, np.int32) for n in rng.integers(*lengths, size, endpoint=True))
    return TrajectoryGroup(prompt, [Trajectory(x, np.zeros_like(x)) for x in samples])


def random_groups(count: int, size: int, lengths: tuple[int, int]) -> list[TrajectoryGroup]:
    rng = np.random.default_rng(0)
    return [sampled(rng, tuple(rng.integers(0, 49152, 100).tolist()), size, lengths) for _ in range(count)]


@contextlib.contextmanager
def as_one_of(hosts: int) -> Iterator[None]:
    """Packing builds the rows of the first of so many hosts, and copies them to its devices. It gives host arrays."""

    def own_rows(mesh: Mesh, count: int) -> np.ndarray:
        return np.arange(count) < count // hosts

    def place(tree: Any, layouts: Any) -> Any:
        for x, layout in zip(jax.tree.leaves(tree), jax.tree.leaves(layouts), strict=True):
            indices = layout.devices_indices_map(x.shape)
            own = layout.mesh.devices.ravel()[: layout.mesh.size // hosts]
            jax.block_until_ready([jax.device_put(x[indices[device]], device) for device in own])
        return tree

    with mock.patch.multiple(_packing, own_rows=own_rows, place=place, create=True):
        yield


def pack_for_accelerators(groups: Sequence[TrajectoryGroup], length: int, devices: int, tokens: int = 4096) -> Packed:
    """Of groups whose samples may have `length` tokens, with up to `tokens` in a microbatch on each device."""
    mesh = jaxrl_lm.make_mesh(devices=jax.devices()[:devices])
    shape = len(groups), len(groups[0].trajectories), length
    sizes = {"longest": 100 + length, "episodes": shape[0] * shape[1], "max_length": 2 * length, "tokens": tokens}
    with mock.patch.object(_cpu, "on_cpu", lambda _: False):
        return pack(groups, shape, _microbatches.choose_buckets(list, mesh, **sizes), mesh)


def build_for_each_pass(packed: Packed) -> None:
    for _ in range(PASSES):
        for _ in packed.microbatches:
            pass


def shapes(packed: Packed) -> list[tuple[int, int]]:
    return [(x.rows, x.length) for x in packed.buckets]


def split_groups(packed: Packed) -> int:
    return packed.split_groups


def measure(work: Callable[[], object]) -> str:
    seconds = statistics.median(timeit.repeat(work, "gc.enable()", time.process_time, 3, 1, {"gc": gc}))
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds:.2f} s, {peak / 2**20:.0f} MiB"


def step(count: int, hosts: int, devices: int) -> None:
    groups = random_groups(count, 16, (1024, 1024))
    with as_one_of(hosts):
        found = measure(lambda: build_for_each_pass(pack_for_accelerators(groups, 1024, devices)))
    print(f"A step of {count} x 16 x 1,024, {devices} device(s), on one of {hosts} host(s): {found}")


def straddling(count: int, lengths: tuple[int, int], devices: int, tokens: int) -> None:
    with as_one_of(devices):
        packed = pack_for_accelerators(random_groups(count, 16, lengths), lengths[1], devices, tokens)
    padding = 1 - packed.tokens / sum(rows * length for rows, length in shapes(packed))
    print(
        f"{count} x 16 samples of {lengths[0]} to {lengths[1]} on {devices} devices of {tokens} tokens: "
        f"{split_groups(packed)} groups are split, in {len(shapes(packed))} microbatches with {padding:.1%} padding"
    )


def plan_on_one_cpu(recipe: str, settings: dict[str, Any]) -> Setup:
    config = resolve(jaxrl_lm.get_config(recipe), settings | {"data.shuffle": False}, jaxrl_lm.get_config)
    with mock.patch.object(jax, "devices", return_value=jax.devices()[:1]):
        return set_up(config, datetime.date.today())


def start_up(model: str, rows: int) -> None:
    data = [{"prompt": f"What is {i} times {i + 1}?"} for i in range(rows)]
    settings = {"model.path": model, "data.path": data, "max_new_tokens": 1024, "reward.fn": workload.digit_share}
    print(f"Planning dapo on {rows} rows: {measure(lambda: plan_on_one_cpu('dapo', settings))}")


def padding(name: str, setup: Setup, steps: int, lengths: tuple[int, int] | None = None) -> None:
    """Of the first steps. With `lengths`, the rows get random samples."""
    rng, config, real, found = np.random.default_rng(0), setup.config, 0, []
    for i in range(steps):
        groups = [x.group for x in setup.data.draw(i * config.batch_size)[0]]
        groups = [sampled(rng, x.prompt, config.group_size, lengths) for x in groups] if lengths else groups
        [packed] = setup.pack(groups, setup.rollouts.spec.shape)
        real += sum(_microbatches.largest_tree([x]) for x in groups)
        found.append(shapes(packed))
    padded = [sum(rows * length for rows, length in x) for x in found]
    print(
        f"{name}: {real} tokens take {sum(padded)} in {sum(map(len, found))} microbatches. The median step has "
        f"{statistics.median_low(padded)}, and the largest {max(padded)}. Shapes: {sorted(set().union(*found))}"
    )


def one_long_row(model: str) -> None:
    rows = [{"prompt": f"What is {i} and {i}?", "chosen": f" It is {2 * i}.", "rejected": " No."} for i in range(192)]
    long = {"prompt": "Count.", "chosen": " one" * 4000, "rejected": " No."}
    for name, data in (("192 short pairs", rows), ("With one of 4,000 tokens", [*rows[:100], long, *rows[100:]])):
        padding(name, plan_on_one_cpu("dpo", {"model.path": model, "data.path": data, "max_length": 4096}), 24)
    settings = {"model.path": model, "data.path": rows[:32], "reward.fn": workload.digit_share, "batch_size": 2}
    for limit in (128, 4096):
        setup = plan_on_one_cpu("grpo", settings | {"max_new_tokens": limit})
        padding(f"Samples of 5 to 25 tokens under max_new_tokens={limit}", setup, 16, (5, 25))


def workloads(model: str, pairs: str | None, prompts: str | None) -> None:
    if pairs:
        settings = {"model.path": model, "data.path": pairs, "batch_size": DPO.pairs, "max_length": DPO.max_length}
        padding("5 DPO steps", plan_on_one_cpu("dpo", settings | {"eval.samples": 0}), 5)
    if prompts:
        settings = {"model.path": model, "data.path": prompts, "batch_size": GRPO.prompts, "group_size": GRPO.samples}
        settings |= {"max_new_tokens": GRPO.new_tokens, "reward.fn": workload.digit_share, "eval.samples": 0}
        for shortest in (GRPO.new_tokens, GRPO.new_tokens // 2):
            name = f"5 GRPO steps with samples of {shortest} to {GRPO.new_tokens}"
            padding(name, plan_on_one_cpu("grpo", settings), 5, (shortest, GRPO.new_tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workload.MODEL)
    parser.add_argument("--dpo", metavar="DATA", help="count the padding of steps.py's DPO steps on this file")
    parser.add_argument("--grpo", metavar="DATA", help="and that of its GRPO steps")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    for count, hosts, devices in ((51, 64, DEVICES), (512, 64, DEVICES), (6, 1, 1), (64, 1, 1)):
        step(count, hosts, devices)
    straddling(256, (100, 1024), 64, 4096)
    straddling(64, (100, 8192), 8, 16384)
    one_long_row(args.model)
    for rows in (400, 4000):
        start_up(args.model, rows)
    workloads(args.model, args.dpo, args.grpo)


if __name__ == "__main__":
    main()
