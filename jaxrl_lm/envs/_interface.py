"""What an environment is, and checks of what it returns. These raise ValueError with the cause."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxrl_lm.data import as_text, show
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Text, Tools


class Environment(Protocol):
    """A text environment. Any class with these two methods is one; each episode gets an instance of its own.

    An observation is text or a list of `{role, content}` messages. The methods may be async. A method `close()`, if
    there is one, is called when its group has ended. A method `out_of_turns()`, if there is one, is called when
    `max_turns` cuts the episode off, and gives a reward to add to the last turn's.
    """

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Text, dict[str, Any]]:
        """The first observation and `info`, which depend on the arguments alone.

        `options` has the columns of the data's row, and `held_out`. `info["tools"]` may list JSON schemas of tools.
        """

    def step(self, action: str) -> tuple[Text, float, bool, bool, dict[str, Any]]:
        """The next observation, the reward, `terminated`, `truncated` and `info`."""


class ResetArgs(NamedTuple):
    """The arguments of `reset`."""

    seed: int
    options: Mapping[str, Any]


def reset_args(row: Any, held_out: bool) -> ResetArgs:
    """The problem that a row of the data poses. Without a column `seed`, its seed is its number from 0."""
    columns, prompt = row.columns, row.prompt
    seed = row.number - 1 if columns.get("seed") is None else columns["seed"]
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**31:
        expected = "a whole number from 0 to 2**31 - 1"
        raise UserError(f"Row {row.number}: an environment's seed must be {expected}, not {seed!r:.40}.")
    return ResetArgs(int(seed), columns | ({"prompt": prompt} if prompt else {}) | {"held_out": held_out})


class ResetResult(NamedTuple):
    observation: Text
    tools: Tools
    runs_calls: bool = False  # Whether it finds the model's calls with `find_calls`, as `envs.Tools` does.


class CutOff(str):
    """The text of a turn that reached `max_new_tokens` before its stop token."""


class StepResult(NamedTuple):
    observation: Text
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    @property
    def numbers(self) -> dict[str, float]:
        """The entries of `info` that can be averaged."""
        return {name: float(x) for name, x in self.info.items() if is_quantity(x)}


def as_reset_result(result: Any) -> ResetResult:
    observation, info = _unpack(result, "observation", "info")
    tools = info.get("tools")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(x, dict) for x in tools)):
        raise ValueError(f"info['tools'] must be a list of JSON schemas, not {show(tools)}")
    return ResetResult(_as_observation(observation), tools or None, bool(info.get("runs_calls")))


def as_step_result(result: Any) -> StepResult:
    observation, reward, terminated, truncated, info = _unpack(result, *StepResult._fields)
    reward = as_reward(reward)
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if not isinstance(flag, bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {show(flag)}")
    is_absent = observation is None or (isinstance(observation, list) and not observation)
    observation = "" if terminated and is_absent else _as_observation(observation)
    return StepResult(observation, reward, bool(terminated), bool(truncated), dict(info))


def as_reward(reward: Any) -> float:
    if not is_quantity(reward) or abs(reward) > float(np.finfo(np.float32).max):
        raise ValueError(f"the reward must be a finite number, not {show(reward)}")
    return float(reward)


def is_quantity(x: Any) -> bool:
    """Whether it is a finite number or a boolean."""
    return isinstance(x, numbers.Real | np.bool_) and math.isfinite(x)


def _as_observation(value: Any) -> Text:
    observation = as_text(value, "observation")
    for text in [observation] if isinstance(observation, str) else [x["content"] for x in observation]:
        text.encode()  # Half of a surrogate pair is no text to a tokenizer.
    return observation


def _unpack(result: Any, *names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise ValueError(f"it must return ({', '.join(names)}), not {show(result)}")
    if not isinstance(result[-1], Mapping):
        raise ValueError(f"info must be a dictionary, not {show(result[-1])}")
    return result
