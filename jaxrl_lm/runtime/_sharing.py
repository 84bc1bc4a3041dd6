"""Compiles functions of several models that hold some of the same arrays."""

from collections.abc import Callable
from typing import Any

import flax.struct
import jax


@flax.struct.dataclass
class Deduplicated:
    """A tree in which an array counts as one leaf however often it appears."""

    leaves: list[Any]
    places: tuple[int, ...] = flax.struct.field(pytree_node=False)
    structure: Any = flax.struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: Any) -> "Deduplicated":
        leaves, structure = jax.tree.flatten(tree)
        distinct = {id(x): x for x in leaves}
        number = {key: i for i, key in enumerate(distinct)}
        return cls(list(distinct.values()), tuple(number[id(x)] for x in leaves), structure)

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self.structure, [self.leaves[i] for i in self.places])


class DeduplicatingJit:
    """`jax.jit`, but an array that the first argument holds several times, real or abstract, is passed once."""

    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        def program(first: Deduplicated, *rest: Any) -> Any:
            return fn(first.tree, *rest)

        program.__name__ = fn.__name__
        self._jitted = jax.jit(program, **options)

    def __call__(self, first: Any, *rest: Any) -> Any:
        return self._jitted(Deduplicated.of(first), *rest)

    def trace(self, first: Any, *rest: Any) -> jax.stages.Traced:
        return self._jitted.trace(Deduplicated.of(first), *rest)

    def lower(self, first: Any, *rest: Any) -> jax.stages.Lowered:
        return self.trace(first, *rest).lower()
