"""The order of stages. Those named `ARRAY_1`, `ARRAY_2`, ... form a chain that rewrites ARRAY."""

import graphlib
import re
from collections.abc import Mapping

from jaxrl_lm.errors import UserError
from jaxrl_lm.training._binding import Bound


def _link(name: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.+)_([0-9]+)", name)
    return (found[1], int(found[2])) if found else (name, -1)


def output_of(name: str) -> str:
    """The array that the stage of this name gives."""
    return _link(name)[0]


def in_order(stages: Mapping[str, Bound]) -> dict[str, Bound]:
    """Each stage comes after the earlier links of its own chain, and after every link of the chains that it takes."""

    def precedes(other: str, name: str) -> bool:
        if output_of(other) == output_of(name):
            return _link(other) < _link(name)
        return output_of(other) in stages[name].inputs

    graph = {name: [other for other in stages if precedes(other, name)] for name in stages}
    try:
        return {name: stages[name] for name in graphlib.TopologicalSorter(graph).static_order()}
    except graphlib.CycleError as error:
        raise UserError(f"The stages {' and '.join(sorted(set(error.args[1])))} need each other's results.") from error
