"""Text environments. Train in one with `env.fn`, or let a model play it with `jaxrl_lm.play`."""

from jaxrl_lm.envs._environment import (
    EnvFactory,
    Environment,
    EnvWorker,
    ResetArgs,
    ResetResult,
    StepResult,
    open_workers,
    reset_args,
)
from jaxrl_lm.envs._games import Arithmetic, Maze, Wordle, calculator
from jaxrl_lm.envs._tools import Tools
from jaxrl_lm.envs._transcript import History, Renderer, as_messages

__all__ = ["Arithmetic", "Environment", "Maze", "Tools", "Wordle", "calculator"]
