"""Points out rewards that are finite, but too large for float32 to train on."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm.config import flatten, function_name
from jaxrl_lm.training._binding import Arrays

_HUGE = 2.0**24  # From here on, adding 1 changes no float32.


def describe_huge_reward(config: ConfigDict, rows: Sequence[int], arrays: Arrays) -> str | None:
    """A message that names the largest reward of a batch, its row and its origin, or None if none is huge."""
    if "reward" not in arrays:
        return None
    totals = np.asarray(arrays["reward"]).sum(-1, np.float64)
    group, episode = divmod(int(np.argmax(np.abs(totals))), totals.shape[1])
    if not abs(totals[group, episode]) >= _HUGE:
        return None
    return (
        f"{_origin(config)} gave row {rows[group]} the reward {totals[group, episode]:.3g}. "
        "In float32 it drowns the ordinary rewards with which it is compared or averaged, and an update that "
        "overflows is skipped. Bound the reward, or return None for no score."
    )


def _origin(config: ConfigDict) -> str:
    names = [
        f"{key} ({function_name(x)})"
        for key, x in flatten(config).items()
        if x is not None and key.startswith(("reward.", "env.", "rollout.")) and key.endswith((".fn", ".model"))
    ]
    return " or ".join(names) or "The data"
