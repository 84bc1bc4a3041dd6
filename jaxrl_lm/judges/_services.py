"""What TRL gives a reward function beside the samples."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Has a reward function called with these keywords, in the thread where it must run.
Dispatch = Callable[[Any, dict[str, Any]], Any]


@dataclasses.dataclass
class TrainerProgress:
    """The fields of transformers' `TrainerState` that say how far a run is."""

    global_step: int = 0  # How many steps are done.
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class RewardContext:
    """The arguments `trainer_state`, `log_metric` and `log_extra`, and what the functions have logged through them."""

    def __init__(self, progress: TrainerProgress | None = None, dispatch: Dispatch | None = None) -> None:
        self.dispatch = dispatch or (lambda function, keywords: function.call(keywords))
        self.trainer_state = dataclasses.replace(progress or TrainerProgress())
        self.metrics: dict[str, list[float]] = collections.defaultdict(list)
        self.extras: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[name].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        values = [x.item() if isinstance(x, np.generic) else x for x in values]
        self.extras[column] = [x if x is None or isinstance(x, int | float | str) else str(x) for x in values]
