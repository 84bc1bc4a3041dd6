"""What programs are run with: settings, models and their tokenizers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxrl_lm.judges import Grader, TrainerProgress
from jaxrl_lm.rollouts._lm import SampleDefaults
from jaxrl_lm.rollouts._row import RoleTokenizer, Row
from jaxrl_lm.runtime import Model


@dataclasses.dataclass(frozen=True)
class RolloutSettings:
    """What stays the same from step to step."""

    max_length: int
    sequences: int  # How many are expected at once. The default number of slots is no larger.
    slots: int | None = None
    engine_memory: int | None = None  # Bytes on each device, for all engines together. None asks the device.
    stop_ids: tuple[int, ...] | None = None  # In place of the policy's own.
    temperature: float = 1.0  # Of readouts.
    seed: int = 0
    timeout: float | None = 600.0
    max_calls: int = 10_000


@dataclasses.dataclass(frozen=True)
class RolloutInputs:
    """What one run of the programs is given, besides its rows."""

    models: Mapping[str, Model]  # By role, the policy first.
    key: jax.Array
    defaults: SampleDefaults
    grader: Grader | None = None
    first: int = 0  # The index of the first row among all that share `key`.
    step: int = 0
    held_out: bool = False
    state: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    memory: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The states of the stages.
    progress: TrainerProgress | None = None
    next_rows: Callable[[int], list[Row]] = lambda _: []  # All hosts call it together.


def make_role_tokenizers(models: Mapping[str, Model], stop_ids: tuple[int, ...] | None) -> dict[str, RoleTokenizer]:
    """By role. Those that have the first one's tokenizer share its codec."""
    codecs: dict[str, RoleTokenizer] = {}
    for role, model in models.items():
        tokenizer, first = model.tokenizer, next(iter(codecs.values()), None)
        if first and tokenizer is first.tokenizer:
            codecs[role] = first
            continue
        vocabulary = next((x.vocabulary for x in codecs.values() if _have_same_ids(x.tokenizer, tokenizer)), role)
        own_stop_ids = tokenizer.stop_ids if first or stop_ids is None else stop_ids
        codecs[role] = RoleTokenizer(
            role, tokenizer, own_stop_ids, model.decoder.config.vocab_size, vocabulary, not first
        )
    return codecs


@functools.lru_cache(32)
def _have_same_ids(first: Any, second: Any) -> bool:
    return bool(first.has_same_ids(second))
