"""One jitted function of a run, with abstract arguments."""

import dataclasses
from typing import Any

import jax

from jaxrl_lm.planning._work import Work
from jaxrl_lm.training import Kind


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    kind: Kind
    jitted: Any
    arguments: tuple[Any, ...]
    beside: Any  # Arrays that are on the devices meanwhile, besides the run's state.
    runs: float  # In one step. It is 0 if only evaluations run it.
    work: Work  # Of one run, on one device.

    def lower(self) -> jax.stages.Lowered:
        return self.jitted.lower(*self.arguments)


def copies(tree: Any, count: int = 1) -> list[Any]:
    """Further arrays with the shapes and shardings of those in `tree`."""
    return [jax.tree.map(lambda x: x.update(), tree) for _ in range(count)]
