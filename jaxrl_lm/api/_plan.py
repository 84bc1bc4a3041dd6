"""Says whether a run fits a TPU or GPUs, before they are rented."""

from collections.abc import Mapping
from typing import Any

from jaxrl_lm.accelerators import parse_gpu, parse_tpu
from jaxrl_lm.api._arguments import Recipe, as_config
from jaxrl_lm.config import COUNT, flatten
from jaxrl_lm.errors import UserError
from jaxrl_lm.planning import plan_on, resolve_without_data


def plan(
    recipe: Recipe,
    tpu: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    gpu: str | None = None,
    slices: int = 1,
) -> dict[str, Any]:
    """Compiles a run for a TPU or for GPUs, from shapes alone, and returns what `jaxrl-lm plan --json` prints.

    Args:
      recipe: as for `train`. Each model's folder need hold only its config.json, and no data is read.
      tpu: one slice, such as `v5e-256`.
      overrides: values by dotted config key. What they leave open is chosen as `train` chooses it.
      gpu: in place of `tpu`, a model and a count, such as `h100-8`.
      slices: how many slices of the TPU the run spans.
    """
    if (tpu is None) == (gpu is None):
        raise UserError("Give either tpu, such as v5e-8, or gpu, such as h100-8.")
    machine, overrides = parse_gpu(str(gpu)) if tpu is None else parse_tpu(tpu), flatten(overrides or {})
    if gpu and slices != 1:
        raise UserError("slices is for TPUs. For several nodes, count all their GPUs, as in h100-64.")
    if not COUNT.accepts(slices):
        raise UserError(f"slices must be {COUNT.expected}, not {slices!r}.")
    return plan_on(resolve_without_data(as_config(recipe), overrides), machine, slices)
