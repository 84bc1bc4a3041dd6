"""A run on its devices: its programs, and what stays there between them."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm.planning._program import Program
from jaxrl_lm.planning._sampling import engines, sampling_programs, scoring_program
from jaxrl_lm.planning._stand_ins import plan_from_shapes
from jaxrl_lm.planning._training import Step
from jaxrl_lm.runtime import row_shards
from jaxrl_lm.training import Trainer, reward_models


class Layout:
    """`memory` is the bytes that JAX may use on each accelerator. The run is fitted to it as `train` would."""

    def __init__(self, config: ConfigDict, devices: Sequence[Any], memory: int | None = None, slices: int = 1) -> None:
        self.plan = plan_from_shapes(config, devices, memory, slices)
        self.mesh, self.trainer = self.plan.fit.mesh, Trainer(self.plan)
        self.step, state = Step(self.trainer), self.trainer.abstract_state
        self.engines = engines(self.plan, state.params)
        self.judges = reward_models(config, self.mesh)
        self.resident = {
            "weights": state.params,
            "optimizer": (state.optimizer, state.memory),
            "reward_models": [x.params for x in self.judges.values() if x],
        }

    def programs(self) -> list[Program]:
        # Episodes are scored while others are being sampled.
        in_step = [x.calls.resident for x in self.engines if x.sequences]
        scoring = [scoring_program(self.plan, name, x, in_step) for name, x in self.judges.items() if x]
        return [*sampling_programs(self.plan, self.engines), *scoring, *self.step.programs()]

    @property
    def is_full(self) -> bool:
        """Whether every shard of the batch has a row."""
        return bool(self.step.rows // self.plan.config.minibatches >= row_shards(self.mesh))
