"""Measures this machine's peak rate of matrix products. Given a traced run, also says where its step's time went.

Make the run on a CPU with `step_jaxrl_lm.py --trace FOLDER`. For an accelerator's trace, use XProf.
"""

import argparse
import collections
import json
import re
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxrl_lm.models import einsum
from jaxrl_lm.runtime import compiler_options, make_mesh


def peak_flops(dtype: str, size: int) -> float:
    x, options = jnp.ones((size, size), dtype), compiler_options(make_mesh())
    product = jax.jit(lambda a, b: einsum("ij,jk->ik", a, b, jnp.dtype(dtype)), compiler_options=options)
    return 2 * size**3 / min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=200))


def seconds_by_kind(trace: Path) -> collections.Counter[tuple[str, str]]:
    """By program and kind of operation. Operations that overlap share the time equally."""
    edges = []
    for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
        for event in (x for line in plane.lines for x in line.events):
            stats = dict(event.stats)
            if "hlo_op" in stats and not re.match("while|cond|call", event.name):
                kind = "products" if re.match("dot|ynn", event.name) else "other"
                key = stats["hlo_module"].removeprefix("jit_"), kind
                edges += [(event.start_ns, 1, key), (event.end_ns, -1, key)]
    found, running, last = collections.Counter(), collections.Counter(), 0
    for time, change, key in sorted(edges):
        for name, count in (+running).items():
            found[name] += (time - last) / 1e9 * count / running.total()
        running[key] += change
        last = time
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--size", type=int, default=2048, help="of the square matrices; an accelerator needs 8192")
    args = parser.parse_args()
    print(f"Peak: {(peak := peak_flops(args.dtype, args.size)) / 1e9:.0f} GFLOP/s")
    for run in args.runs:
        step = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        total, found = step["step_seconds"], seconds_by_kind(max(run.glob("profile/**/*.xplane.pb")))
        print(f"{run}: {total:.1f} s, {step['model_flops'] / total / peak:.0%} of the peak")
        for (program, kind), seconds in found.most_common():
            if seconds > total / 200:
                print(f"  {program}, {kind}: {seconds / total:.1%}")
        print(f"  in no operation: {1 - found.total() / total:.1%}")


if __name__ == "__main__":
    main()
