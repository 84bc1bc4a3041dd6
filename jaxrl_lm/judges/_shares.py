"""Splits a call of a reward function among the hosts. A group stays whole, as the function may compare within it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxrl_lm.hosts import gather, own_share
from jaxrl_lm.judges._services import RewardContext

GROUP = "<group>"  # The key of the input that tells one group's completions from the next.

Inputs = Mapping[str, list[Any]]
Waiting = Callable[[], list[Any]]


def start_share(start: Callable[[Inputs, RewardContext], Waiting], inputs: Inputs, services: RewardContext) -> Waiting:
    """Starts on this host's groups, and gives a way to wait for the results of all."""
    groups = inputs[GROUP]
    bounds = [*(i for i, x in enumerate(groups) if i == 0 or x != groups[i - 1]), len(groups)]
    share, own = own_share(len(bounds) - 1), RewardContext(services.trainer_state)
    own.trainer_state.is_world_process_zero = jax.process_index() == 0
    waiting: list[Waiting] = []

    def begin() -> None:
        if share:
            waiting.append(start({key: x[bounds[share.start] : bounds[share.stop]] for key, x in inputs.items()}, own))

    def wait() -> list[Any]:
        parts = gather(lambda: (waiting[0]() if waiting else [], own.metrics, own.extras))
        for _, metrics, _ in parts:
            for name, values in metrics.items():
                services.metrics[name] += values
        for column in dict.fromkeys(column for *_, extras in parts for column in extras):
            services.extras[column] = [x for *_, extras in parts for x in extras.get(column, ())]
        return [x for results, *_ in parts for x in results]

    gather(begin, bounds)
    return wait
