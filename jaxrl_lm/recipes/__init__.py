"""One config per method or task. Each module holds a family of them, as the table `RECIPES`."""

import copy
import functools
import importlib
import os
import pkgutil
from collections.abc import Mapping

from ml_collections import ConfigDict

from jaxrl_lm.config import DefaultRate, flatten, load_function, make_config
from jaxrl_lm.errors import UserError, describe_failure, did_you_mean
from jaxrl_lm.recipes._catalogue import methods, methods_as_markdown, methods_as_text
from jaxrl_lm.recipes._parts import Settings


@functools.cache
def _recipes() -> dict[str, Settings]:
    families = (importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__))
    return {name: settings for family in families for name, settings in getattr(family, "RECIPES", {}).items()}


def _names() -> list[str]:
    return sorted(_recipes())


def get_config(recipe: str | os.PathLike[str]) -> ConfigDict:
    """A new config from a recipe's name, or from a `.py` file that defines `get_config()`."""
    recipe = os.fspath(recipe)
    if recipe in _recipes():
        settings = copy.deepcopy(_recipes()[recipe])
        rates = {key: DefaultRate(x) for key, x in settings.items() if key.endswith("optimizer.learning_rate")}
        return make_config(settings | rates)
    if not recipe.endswith(".py"):
        raise UserError(
            f"There is no recipe {recipe!r}.{did_you_mean(recipe, _names())} "
            f"Give a .py file or one of: {', '.join(_names())}. `jaxrl-lm methods` describes them."
        )
    build = load_function(f"{recipe}:get_config", "The recipe")
    try:
        config = build()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"get_config() in {recipe} raised {describe_failure(error)}") from error
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"get_config() in {recipe} must return a config, not {type(config).__name__}.")
    return make_config(flatten(config))
