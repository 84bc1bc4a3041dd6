"""From a classifier's logits to one score."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from jaxrl_lm.errors import UserError

_OUTPUTS = ("probability", "log_probability", "logit")


@dataclasses.dataclass(frozen=True)
class Label:
    index: int
    output: str
    exclusive: bool

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """`[..., labels]` to `[...]`."""
        if self.output != "logit":
            logits = logits - (
                np.logaddexp.reduce(logits, -1, keepdims=True) if self.exclusive else np.logaddexp(logits, 0)
            )
        return (np.exp(logits) if self.output == "probability" else logits)[..., self.index]


def choose_label(
    path: str | os.PathLike[str], labels: Sequence[str], exclusive: bool, label: str | None, output: str
) -> Label:
    names = [name.lower() for name in labels]
    if label is None and len(names) == 1:
        label = names[0]
    if label is None or label.lower() not in names:
        raise UserError(f"reward.label must be one of {', '.join(labels)} for {path}, not {label!r}.")
    if output not in _OUTPUTS:
        raise UserError(f"reward.output must be {' or '.join(_OUTPUTS)}, not {output!r}.")
    return Label(names.index(label.lower()), output, exclusive)
