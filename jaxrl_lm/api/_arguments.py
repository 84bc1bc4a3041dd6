"""What the public functions do with their arguments alike."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
from ml_collections import ConfigDict

from jaxrl_lm.config import Kind
from jaxrl_lm.errors import UserError, advising
from jaxrl_lm.hosts import in_lockstep
from jaxrl_lm.recipes import get_config
from jaxrl_lm.runtime import Model, use_compilation_cache

Recipe: TypeAlias = str | os.PathLike[str] | ConfigDict | Mapping[str, Any]
P = ParamSpec("P")
R = TypeVar("R")
_ADVICE = (
    "Where the command has them, lower batch_size or slots, which bound the sequences that are decoded at once, and "
    "max_new_tokens or max_length, with which each grows. On an accelerator, bfloat16 halves the weights."
)


def on_all_hosts(fn: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that all hosts call together, unless they give it a model that is on one host alone."""

    @functools.wraps(fn)
    def together(*args: P.args, **kwargs: P.kwargs) -> R:
        if jax.process_count() > 1 and not jax.distributed.is_initialized():
            raise UserError(
                f"This job has {jax.process_count()} hosts, which have not been joined. Add --distributed or, in "
                "Python, call jax.distributed.initialize() first."
            )
        use_compilation_cache()
        meshes = [x.mesh for x in (*args, *kwargs.values()) if isinstance(x, Model)]
        with in_lockstep(jax.process_count() > 1 and all(mesh.is_multi_process for mesh in meshes)):
            return fn(*args, **kwargs)

    return together


def as_config(recipe: Recipe) -> ConfigDict | Mapping[str, Any]:
    return get_config(recipe) if isinstance(recipe, str | os.PathLike) else recipe


def advising_on_memory(fn: Callable[P, R]) -> Callable[P, R]:
    """For a function that samples or reads without training."""
    return advising(lambda: _ADVICE)(fn)


def check(kind: Kind, **values: Any) -> None:
    """Checks each value that is not None."""
    for name, value in values.items():
        if value is not None and not kind.accepts(value):
            raise UserError(f"{name} must be {kind.expected}, not {value!r}.")
