"""The catalogue of methods."""

import functools
import importlib.resources
import re
import tomllib
from typing import Any

from jaxrl_lm.config import REQUIRED, flatten, function_name, make_config
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.recipes import get_config
from jaxrl_lm.training import build_method

_FIRST = ("preferences", "reward_models", "bellman", "policy_gradient")  # The other families follow by name.


def methods(name: str | None = None) -> list[dict[str, Any]]:
    """Every method, or the one with this name.

    Each has `name`, `kind` (recipe, term, search or guide), `title`, `paper`, `bibtex`, `formula`, `formula_source`,
    `data`, `verified`, its `command` and, for a recipe, the `settings` by which it differs from the config's defaults.
    """
    files = {
        x.name.removesuffix(".toml"): x for x in (importlib.resources.files("jaxrl_lm.recipes") / "methods").iterdir()
    }
    families = [x for x in dict.fromkeys([*_FIRST, *sorted(files)]) if x in files]
    entries = {key: x for family in families for key, x in tomllib.loads(files[family].read_text("utf-8")).items()}
    if name is not None and name not in entries:
        raise UserError(f"There is no method {name!r}.{did_you_mean(name, entries)} `jaxrl-lm methods` lists them.")
    return [_describe(key, entry) for key, entry in entries.items() if name in (None, key)]


@functools.cache
def _papers() -> dict[str, str]:
    """BibTeX entries by arXiv number."""
    entries = (importlib.resources.files("jaxrl_lm.recipes") / "papers.bib").read_text("utf-8").strip().split("\n\n")
    return {number: f"{entry}\n" for entry in entries for number in re.findall(r"eprint = \{(.*)\}", entry)}


def _describe(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    entry = {"name": name, "kind": "recipe", "paper": None, "formula_source": None} | entry
    numbers = re.findall(r"arXiv:(\d+\.\d+)", entry["paper"] or "")
    entry["bibtex"] = "\n".join(_papers()[x] for x in numbers if x in _papers()) or None
    if entry["kind"] == "term":
        command = f"jaxrl-lm train RECIPE --config.loss.plus.NAME.fn=jaxrl_lm.losses:{name}"
        return entry | {"command": command, "settings": {}}
    if entry["kind"] != "recipe":
        return entry | {"command": f"jaxrl-lm generate --{entry['kind']} {name}", "settings": {}}
    recipe, defaults = flatten(get_config(name)), flatten(make_config({}))
    # Binding finds the functions' defaults, and needs a number for each hyperparameter that the user has to give.
    method = build_method(make_config({key: 0 if x is REQUIRED else x for key, x in recipe.items()}))
    values = {f"{x.section}.{key}": v for x in method.functions for key, v in x.values.items()} | recipe
    shown = {key: x for key, x in sorted(values.items()) if x != defaults.get(key) and not isinstance(x, list)}
    settings = {
        key: function_name(x) if callable(x) else x for key, x in shown.items() if not key.startswith("metrics.")
    }
    return entry | {"command": f"jaxrl-lm train {name}", "settings": settings}
