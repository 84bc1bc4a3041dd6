"""Runs large programs one after another, in the memory of one."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxrl_lm.runtime._mesh import on_cpu


def wait_for_memory(mesh: Mesh, previous: Any) -> None:
    """Call it between large programs, with the result of the last one and once the next one's inputs are made.

    A program's results get their memory when it is queued, and on a CPU so does its scratch. A queue would hold that
    of them all.
    """
    jax.block_until_ready(previous)
    if on_cpu(mesh):
        time.sleep(0.002)  # XLA's thread frees the scratch just after it wakes this one, and gives no signal for that.


def sum_results(mesh: Mesh, program: Callable[[Any], Any], inputs: Sequence[Any]) -> Any:
    """The sum of a large program's results. Each input is taken while the devices work on the one before."""
    total = program(inputs[0])
    for x in inputs[1:]:
        wait_for_memory(mesh, total)
        total = optax.tree.add(total, program(x))
    return total
