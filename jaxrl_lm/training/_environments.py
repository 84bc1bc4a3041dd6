"""Builds the environment that a config asks for, and the rollout program that plays it."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm import rollouts
from jaxrl_lm.config import KEYS, function_name, load_function
from jaxrl_lm.envs import EnvFactory
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.rollouts import EnvSettings, Program, Shape
from jaxrl_lm.training._binding import BOOTSTRAP, Arrays, Bound

# Training's own seeds are at least this, and those that come from the number of a row are below it.
FIRST_SEED = 2**30


def environment_program(config: ConfigDict, wanted: Collection[str], functions: Sequence[Bound]) -> Program:
    """The program that plays `env.fn`. `wanted` names the arrays that the method's `functions` take."""
    env = config.env
    if "segment_value" in wanted:
        raise UserError("This method restarts episodes in the middle of a turn, which env.fn does not allow.")
    if env.branch != ("branch_turn" in wanted):
        raise UserError("env.branch=true goes with a loss that takes branch_turn, as refuel does. Use both or neither.")
    if env.branch and "branch_weight" not in wanted:
        raise UserError(
            "A loss that takes branch_turn must also take branch_weight, and multiply each group's term by it. "
            "Otherwise it overweights short episodes, and may learn the worse move."
        )
    others = config.auxiliary, config.selection.replay.fn, config.selection.pick.fn, "ref_rewards" in wanted
    if env.branch and any(others):
        raise UserError("env.branch cannot be combined with auxiliary episodes, replay, selection.pick or ref_rewards.")
    game = configured_game(config, bootstraps(config, functions))
    return Program(rollouts.branched if env.branch else rollouts.in_environment, {"game": game})


def configured_game(config: ConfigDict, bootstraps: bool = False) -> EnvSettings:
    """The environment of a config, with the rules by which it is played."""
    env = config.env
    maker = EnvFactory(bind_environment(env), function_name(env.fn), env.timeout)
    return EnvSettings(maker, env.max_turns, config.history, env.chat, bootstraps)


def with_fresh_seeds(program: Program) -> Program:
    """Gives a row without a `seed` a new one each time that it is drawn."""
    return Program(rollouts.with_fresh_seed, {"program": program, "seeds": range(FIRST_SEED, 2 * FIRST_SEED)})


def bootstraps(config: ConfigDict, functions: Sequence[Bound]) -> bool:
    """Whether an episode that is cut off must end with the context that a further turn would have."""
    return config.history is not None or any(map(_takes_bootstrap_value, functions))


def _takes_bootstrap_value(function: Bound) -> bool:
    return any(name.endswith(BOOTSTRAP) for name in function.inputs) and function.values.get("bootstrap", True)


def environment_arrays(config: ConfigDict, shape: Shape) -> Arrays:
    """The arrays that only an environment gives, for a batch of filler."""
    arrays: Arrays = {"tool_calls": np.zeros(shape[:2], np.float32)}
    if config.env.branch:
        arrays["branch_turn"] = np.zeros(shape[0], np.int32)
        arrays["branch_weight"] = np.zeros(shape[0], np.float32)
    return arrays


def generated_rows(config: ConfigDict) -> list[dict[str, int]]:
    """The rows of a run without `data.path`."""
    return [{"seed": FIRST_SEED + i} for i in range(config.env.problems)]


def bind_environment(settings: ConfigDict | Mapping[str, Any]) -> Callable[[], Any]:
    """`fn` with its arguments, from the section `env` of a config."""
    fn, name = load_function(settings["fn"], "env.fn"), function_name(settings["fn"])
    given = {key: x for key, x in settings.items() if f"env.{key}" not in KEYS}
    parameters = inspect.signature(fn).parameters.values()
    named = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    unknown = [key for key in given if key not in named]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        key = unknown[0]
        hint = did_you_mean(f"env.{key}", [*(f"env.{x}" for x in named), *KEYS])
        raise UserError(
            f"Unknown config key env.{key}.{hint} The arguments of {name} are: {', '.join(named) or 'none'}."
        )
    missing = [key for key, default in named.items() if default is inspect.Parameter.empty and key not in given]
    if missing:
        key = missing[0]
        if f"env.{key}" in KEYS:
            raise UserError(
                f"{name} takes {key}, but env.{key} is not passed on to it. Give that argument another name."
            )
        raise UserError(f"{name} has no default for {key}. Set it with --config.env.{key}=...")
    if tools := named_tools(settings):
        given["tools"] = tools
    return functools.partial(fn, **given)


def named_tools(settings: ConfigDict | Mapping[str, Any]) -> list[Callable[..., Any]]:
    """The functions in `tools`, if that is a list of functions or their names, or such names joined by commas."""
    tools = settings.get("tools")
    tools = tools.split(",") if isinstance(tools, str) else tools
    if isinstance(tools, list | tuple) and all(callable(x) or (isinstance(x, str) and ":" in x) for x in tools):
        return [load_function(x, "env.tools") for x in tools]
    return []
