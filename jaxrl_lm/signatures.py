"""The convention of losses, stages and metrics: positional parameters name arrays, keyword-only ones are settings."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxrl_lm.errors import UserError

EMPTY = inspect.Parameter.empty


def split_signature(fn: Callable[..., Any], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays and the hyperparameters of the function that errors call `name`, each with its default or EMPTY."""
    parameters = inspect.signature(fn).parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise UserError(f"{name} takes *args or **kwargs. Name each array and hyperparameter it needs.")
    arrays = {p.name: p.default for p in parameters if p.kind is not p.KEYWORD_ONLY}
    return arrays, {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


@contextlib.contextmanager
def checked_indices() -> Iterator[None]:
    """JAX clamps an index that is out of range, so in groups of one, episode 1 would silently be episode 0."""
    before = jax.config.values["jax_check_static_indices"]
    jax.config.update("jax_check_static_indices", True)
    try:
        yield
    finally:
        jax.config.update("jax_check_static_indices", before)
