"""The catalogue of methods."""

import functools
import importlib.resources
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl_lm.config import REQUIRED, flatten, function_name, make_config
from jaxrl_lm.errors import UserError, did_you_mean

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
    from jaxrl_lm.recipes import get_config
    from jaxrl_lm.training import build_method

    recipe, defaults = flatten(get_config(name)), flatten(make_config({}))
    # Binding finds the functions' defaults, and needs a number for each hyperparameter that the user has to give.
    method = build_method(make_config({key: 0 if x is REQUIRED else x for key, x in recipe.items()}))
    values = {f"{x.section}.{key}": v for x in method.functions for key, v in x.values.items()} | recipe
    shown = {key: x for key, x in sorted(values.items()) if x != defaults.get(key) and not isinstance(x, list)}
    settings = {
        key: function_name(x) if callable(x) else x for key, x in shown.items() if not key.startswith("metrics.")
    }
    return entry | {"command": f"jaxrl-lm train {name}", "settings": settings}


_NOTATION = (
    "lp_t, lr_t and lo_t are an action's log-probability under the policy, the reference and the old policy. "
    "d_t = lp_t - lr_t, and D is its sum. r_t is a reward, and R its sum. z_t and zr_t are the logits of policy and "
    "reference, lse is logsumexp, V_t is the value before action t, and sg stops the gradient. For pairs, "
    "h = D_chosen - D_rejected, L is the sum of lp_t and A its mean, NLL is the mean of -lp_t over the chosen tokens, "
    "nls(x) = -log sigmoid(x), and eps is label_smoothing. Dp is D against the previous iterate, and win is an "
    "episode's win rate in its group. In policy gradients, A is the advantage, rho_t = exp(lp_t - lo_t), G is the "
    "group's size, and PPO(rho, A) = -min(rho A, clip(rho, 1 - clip_low, 1 + clip_high) A)."
)
_INTRODUCTION = f"""# Methods

`jaxrl-lm methods --format markdown` prints this page. A recipe's loss has the same name in `jaxrl_lm.losses`, and its
docstring says how it is averaged.

{_NOTATION}

"The optimum" is the optimal policy of [the exact problem](exact.md), reached to a KL below 1e-6. Every recipe also
trains a tiny model under `make verify`, and must raise its true objective on fresh samples. No paper's benchmark was
reproduced, and learning rates are starting points.
"""


def _fields(method: Mapping[str, Any], quote: str) -> Iterator[tuple[str, str]]:
    settings = ", ".join(f"{quote}{key}={repr(x).strip(chr(39))}{quote}" for key, x in method["settings"].items())
    fields = {
        "Paper": method["paper"],
        "Formula": quote + method["formula"] + quote,
        "Formula from": method["formula_source"],
        "Needs": method["data"],
        "Run": quote + method["command"] + quote,
        "Recipe": settings,
        "Verified": method["verified"],
    }
    return ((label, text) for label, text in fields.items() if text)


def methods_as_text(methods: Sequence[Mapping[str, Any]]) -> str:
    """A line for each of several methods, or all about one."""
    if len(methods) > 1:
        width = max(len(x["name"]) for x in methods) + 2
        return "".join(
            f"{x['name']:<{width}}{x['kind']:<8}{x['title']}" + (f" ({x['paper']})\n" if x["paper"] else "\n")
            for x in methods
        )
    lines = [f"{label + ':':<14}{text}" for label, text in _fields(methods[0], "")]
    return "\n".join([f"{methods[0]['name']}: {methods[0]['title']}", *lines, "", _NOTATION, ""])


def methods_as_markdown(methods: Sequence[Mapping[str, Any]]) -> str:
    sections = [
        f"\n## {x['name']}\n\n{x['title']}.\n\n"
        + "".join(f"- **{label}:** {text}\n" for label, text in _fields(x, "`"))
        for x in methods
    ]
    return _INTRODUCTION + "".join(sections)
