"""Lets a run that was stored in an earlier format resume as it began. All such migrations are here.

Format 1 had other defaults. Its record says what each setting was, but not whether the user chose it. So the tables
here list the defaults that have changed, and a run keeps each of those that it had, unless an override says otherwise.

In formats 1 and 2, a stage's name gave its place, as in `reward_3`, and a sum of losses could be `loss.terms`. Such a
run keeps its stages' names, as its checkpoints and logs hold them. It resumes with the old keys or the new ones.

Some recipes have gained their papers' settings within format 3. A run of any format that began without one stays so.
A run without an `export_dtype` is older than that key, and exports in float32.
"""

import base64
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from jaxrl_lm import config, values
from jaxrl_lm.config import PLACE_KEYS, Settings, flatten, is_number
from jaxrl_lm.errors import say
from jaxrl_lm.rollouts import REPLAY_BUFFER, Episode, ReplayBuffer, RoleTokenizer, from_bytes, given_episode
from jaxrl_lm.runtime import Trajectory
from jaxrl_lm.training._binding import OPTIONAL_ARRAYS, POLICY

if TYPE_CHECKING:
    from jaxrl_lm.training._setup import Setup


_LAST_WITH_NUMBERED_STAGES = 2
_STAGE_KEY = re.compile(r"(?P<section>(?:streams\.\w+\.)?stages\.\w+)\.(?P<setting>\w+)")
_TERMS = re.compile(r"^((?:streams\.\w+\.)?)loss\.terms\.")

_LOSS, _REWARD = "jaxrl_lm.losses:", "jaxrl_lm.rewards:"
# The keys that format 1 lacked, with the values that leave a run as it was.
_NEW_KEYS: dict[str, Any] = {"optimizer.by_layer": False, "data.keep_pair_order": True, "rollout.max_lag": 0}
_NEW_KEYS |= {f"stages.{name}.fn": None for name in values.__all__}
_NEW_PARTS = ("revisions", "commits", "files", "head_meanings", "held_out", "lora")  # Format 1 may lack these.
# Keys that a run fills in where they are None.
_FILLED_IN = ("max_length", "max_new_tokens", "data.chat", "reward.output")
_OLD_MESH = {"mesh.data": 1, "mesh.fsdp": -1, "mesh.tensor": 1}
# By function, the hyperparameters that are new or have another default, with the values that they had.
_HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    f"{_LOSS}alpha_dpo": {"convention": "trl"},
    f"{_LOSS}discopop": {"tau": 0.05},
    f"{_LOSS}repo": {"kl_on_replayed": True},
    f"{_LOSS}rso_sampled": {"disjoint": False},
    f"{_LOSS}wpo": {"cap": False},
    "jaxrl_lm.advantages:gae": {"bootstrap": True},
    "jaxrl_lm.advantages:qae": {"eps": 1e-8, "ddof": 0, "interpolate": False},
    "jaxrl_lm.advantages:remax": {"gamma": 1.0, "sum_penalties": True},
}
_ANNEAL_STEPS = "rollout.anneal_steps"
_REPLAY_BOUND = "selection.replay.max_tokens"
_GRPO = {"loss.fn": f"{_LOSS}grpo"}
_ALL_GROUPS = {"selection.keep.fn": None}
_HARD_WINS = {"stages.preference.fn": f"{_REWARD}hard_preference"}
# By a setting that tells a recipe of today from the others, what that recipe had in format 1.
_RECIPES: dict[tuple[str, str], dict[str, Any]] = {
    ("loss.fn", f"{_LOSS}archer"): {"critic_warmup": 0},
    ("loss.fn", f"{_LOSS}cispo"): _ALL_GROUPS | {"stages.reward_1.fn": None},
    ("loss.fn", f"{_LOSS}clip_cov"): _ALL_GROUPS,
    ("loss.fn", f"{_LOSS}curry_dpo"): {"roles.ref.copy_every": None},
    ("loss.fn", f"{_LOSS}dqo"): {"loss.min_weight": 1.0, "loss.max_weight": 1.0},
    ("loss.fn", f"{_LOSS}kl_cov"): _ALL_GROUPS,
    ("loss.fn", f"{_LOSS}poad"): {"loss.plus.entropy.fn": None},
    ("loss.fn", f"{_LOSS}repo"): {"loss.beta": 0.04},
    ("loss.fn", f"{_LOSS}rspo"): _HARD_WINS,
    ("loss.fn", f"{_LOSS}segment_po"): {"stages.advantage_1.fn": None, "loss.plus.kl.fn": None},
    ("loss.fn", f"{_LOSS}soft_q_learning"): {"roles.target.follow_rate": 1e-3},
    ("loss.fn", f"{_LOSS}sppo"): _HARD_WINS,
    ("loss.fn", f"{_LOSS}ttrl"): {"loss.plus.kl.fn": None},
    ("loss.fn", f"{_LOSS}unlikeliness"): _ALL_GROUPS,
    ("reward.fn", "jaxrl_lm.answers:toolrl"): _GRPO,
    ("selection.pick.fn", "jaxrl_lm.selection:best_worst"): {"stages.reward_3.beta": 0.05},
    ("selection.priority.fn", "jaxrl_lm.selection:mopps"): _GRPO,
    ("selection.priority.fn", "jaxrl_lm.selection:unsolved"): _GRPO,
    ("stages.z_score.fn", f"{_REWARD}z_score"): {"stages.reward_1.fn": None, "loss.beta": 0.05},
}
# By a recipe's loss, the settings that it has gained. Before, each had the default of its function or key.
_GAINED: dict[str, dict[str, Any]] = {
    f"{_LOSS}alphapo": {"loss.beta": 2.5, "loss.margin": 0.1},
    f"{_LOSS}aot": {"loss.beta": 0.01},
    f"{_LOSS}aot_unpaired": {"loss.beta": 0.01},
    f"{_LOSS}grpo": {"stages.fewest_calls.fn": f"{_REWARD}fewest_calls"},  # In the recipe `otc`.
    f"{_LOSS}nash_md": {"loss.beta": 0.008, "mixture": 0.125},
    f"{_LOSS}nca_pair": {"loss.beta": 0.01},
    f"{_LOSS}remax": {
        "loss.aggregate": "jaxrl_lm.mdp:token_mean",
        "stages.advantage.clip": 5.0,
        "stages.advantage.gamma": 0.99,
        "stages.advantage.sum_penalties": False,
    },
    f"{_LOSS}rloo": {"stages.kl.beta": 0.03},
    f"{_LOSS}rso_sampled": {"loss.disjoint": True},
    f"{_LOSS}sppo_hard": {"loss.beta": 0.001},
}


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """The record of a run, with the keys of the present format. Its `format_version` stays the stored one."""
    version = record["format_version"]
    record = record | {part: {} for part in _NEW_PARTS if part not in record}
    record["config"] = {"export_dtype": "float32"} | record["config"]
    if _is_e3(record) and _ANNEAL_STEPS in flatten(record["config"]):
        record["config"] = unflatten_dict(_with_anneal(record["config"]), sep=".")
    if version > _LAST_WITH_NUMBERED_STAGES:
        return record
    settings = {_new_key(key): x for key, x in flatten(record["config"]).items()}
    if version == 1:
        settings = _NEW_KEYS | {"data.chat": False, "data.stream": False} | _old_hyperparameters(settings) | settings
    if settings.get("reward.model") is None:
        settings["reward.output"] = None  # It was filled in even without a model.
    digests = {name: {_new_key(key): x for key, x in record.get(name, {}).items()} for name in ("code", "files")}
    changes = {"config": unflatten_dict(_with_places(settings), sep="."), **digests}
    return {"first_format_version": version} | record | changes


def _is_e3(record: Mapping[str, Any]) -> bool:
    return bool(flatten(record.get("config", {})).get("rollout.fn") == "jaxrl_lm.programs:e3")


def _with_anneal(settings: Settings) -> dict[str, Any]:
    """Flat settings of `e3`, with `rollout.anneal` in place of the key that repeated the run's length."""
    settings = dict(flatten(settings))
    if _ANNEAL_STEPS in settings:
        settings["rollout.anneal"] = settings.pop(_ANNEAL_STEPS) is not None
    return settings


def _new_key(key: str) -> str:
    """The present spelling of a key in a record of format 1 or 2."""
    if (found := _STAGE_KEY.fullmatch(key)) and found["setting"] in PLACE_KEYS:
        return f"{key}_"  # It was a hyperparameter.
    return _TERMS.sub(r"\1loss.plus.", key)


def resolve_resumed(
    record: Mapping[str, Any],
    load_recipe: Callable[[], Settings],
    overrides: Mapping[str, Any],
    get_recipe: Callable[[str], Settings],
) -> ConfigDict:
    """Resolves the config of a command that resumes the run of a migrated `record`, as it resolved at the start."""
    resolved = _resolve_as_it_was(record, load_recipe, overrides, get_recipe)
    dtypes = {key: resolved[key] or record["config"].get(key) for key in ("compute_dtype", "export_dtype")}
    return config.updated(resolved, dtypes)


def _resolve_as_it_was(
    record: Mapping[str, Any],
    load_recipe: Callable[[], Settings],
    overrides: Mapping[str, Any],
    get_recipe: Callable[[str], Settings],
) -> ConfigDict:
    stored, first_version = flatten(record["config"]), record.get("first_format_version")
    if not (stored.get("eval.kl") or stored.get("eval.samples")):  # It may have no room for the starting model.
        overrides = {"eval.kl": False} | dict(overrides)

    def get_as_it_was(name: str) -> dict[str, Any]:
        return _without_gained(get_recipe(name), stored)

    if _is_e3(record):
        recipe = flatten(load_recipe())
        if (recipe | flatten(overrides)).get(_ANNEAL_STEPS) is not None:
            say(f"{_ANNEAL_STEPS} is now rollout.anneal=true, with which the annealing ends at the run's last step.")
        return config.resolve(_with_anneal(recipe), _with_anneal(overrides), get_as_it_was)
    if first_version not in range(1, _LAST_WITH_NUMBERED_STAGES + 1):
        return config.resolve(_without_gained(load_recipe(), stored), overrides, get_as_it_was)
    with _reading_old_recipes(stored):
        recipe, overrides = _with_present_sections(_without_gained(load_recipe(), stored), overrides)
        named = [section for section, stage in _split_stages(recipe)[0].items() if "output" in stage]
        if any(stored.get(f"{section}.fn") for section in named):
            recipe = _with_numbered_stages(recipe, {})  # The run has a stage of its own by a name such as `kl`.
        if first_version == 1:
            overrides = _format_1_defaults(stored, recipe) | overrides
        had_no_bound = stored.get("selection.replay.fn") and stored.get(_REPLAY_BOUND) is None
        if had_no_bound and recipe.get(_REPLAY_BOUND) in (None, config.KEYS[_REPLAY_BOUND].default):
            overrides = {_REPLAY_BOUND: None} | overrides  # The run is older than the bound.
        settings = config.apply_overrides(
            recipe, overrides, lambda name: _with_present_sections(get_as_it_was(name), {})[0]
        )
    for key in settings.keys() - overrides.keys():
        stream, within = config.split_stream(key)
        if within == "loss.heads" and not (stored.get(key) or stored.get(f"{config.stream_prefix(stream)}loss.fn")):
            del settings[key]  # `loss.fn=None` used to clear it.
    settings = _with_places(_with_numbered_stages(settings, stored))
    return config.checked_config(_inherited_by_metrics(stored, settings) | settings)


def _without_gained(recipe: Settings, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe, flat and less the settings in `_GAINED` that no stream of the `stored` run has."""
    recipe = flatten(recipe)
    had = []
    for key, value in stored.items():
        within = config.split_stream(key)[1]
        section, _, setting = within.rpartition(".")
        stage = config.stage_in_place_of(section, recipe)
        had.append((f"{stage}.{setting}" if stage else within, value))

    def is_gained(key: str) -> bool:
        stream, within = config.split_stream(key)
        loss = recipe.get(f"{config.stream_prefix(stream)}loss.fn")
        gained = _GAINED.get(loss, {}) if isinstance(loss, str) else {}
        return within in gained and recipe[key] == gained[within] and (within, gained[within]) not in had

    return {key: x for key, x in recipe.items() if not is_gained(key)}


@contextlib.contextmanager
def _reading_old_recipes(stored: Mapping[str, Any]) -> Iterator[None]:
    """Lets recipe files use stages' numbers. A built-in stage takes its number if a `stored` one has its name."""
    own = tuple(f"stages.{name.rpartition('.')[2]}." for name, x in _split_stages(stored)[0].items() if x.get("fn"))

    def free_names(recipe: dict[str, Any]) -> dict[str, Any]:
        clashing = {key: x for key, x in recipe.items() if key.startswith(own)}
        return {key: x for key, x in recipe.items() if key not in clashing} | _with_numbered_stages(clashing, {})

    token = config.RECIPE_MIGRATION.set(free_names)
    try:
        yield
    finally:
        config.RECIPE_MIGRATION.reset(token)


def key_spellings(
    key: str, load_recipe: Callable[[], Settings], overrides: Mapping[str, Any], get_recipe: Callable[[str], Settings]
) -> list[str]:
    """A swept key, and then any spelling that it had in formats 1 and 2, after which a sweep named its folders."""
    if not (found := _STAGE_KEY.fullmatch(key)):
        return list(dict.fromkeys([key, key.replace("loss.plus.", "loss.terms.")]))
    with _reading_old_recipes({}):
        settings = config.apply_overrides(load_recipe(), overrides, get_recipe)
    place = {name: x for name in PLACE_KEYS if (x := settings.get(f"{found['section']}.{name}")) is not None}
    numbered = _split_stages(_with_numbered_stages(flatten({found["section"]: place}), {}))[0]
    setting = re.sub(r"^(output|order)_$", r"\1", found["setting"])
    return list(dict.fromkeys([key, *(f"{section}.{setting}" for section in numbered)]))


def with_present_names(runs: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """The flat settings of compared runs. A numbered stage gets the name that another run has for the same stage."""

    def identities(run: Mapping[str, Any], numbered: bool) -> Iterator[tuple[str, tuple[Any, ...]]]:
        for section, stage in _split_stages(run)[0].items():
            stages, _, name = section.rpartition(".")
            if bool(config.numbered_place(name)) == numbered:
                yield section, (stages, *map(stage.get, ("fn", *PLACE_KEYS)))

    names = {identity: section for run in runs for section, identity in identities(run, numbered=False)}
    for run in map(dict, runs):
        for section, stage in _split_stages(run)[0].items():  # Only some records have the places that say nothing.
            if "fn" not in stage or (stage.get("output") == section.rpartition(".")[2] and "order" not in stage):
                run = {key: x for key, x in run.items() if key not in (f"{section}.output", f"{section}.order")}
        for section, identity in identities(run, numbered=True):
            if (name := names.get(identity)) and f"{name}.fn" not in run:
                old = re.compile(rf"(?<!\S){re.escape(section)}(?=\.)")  # Also in `code of stages.reward_3.fn`.
                run = {old.sub(name, key): x for key, x in run.items()}
        yield run


def _old_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    functions = {key.removesuffix("fn"): x for key, x in settings.items() if key.endswith(".fn")}
    return {section + key: x for section, fn in functions.items() for key, x in _HYPERPARAMETERS.get(fn, {}).items()}


def _format_1_defaults(stored: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides that give a run the defaults of format 1 with which it began."""
    old = {key: x for key, x in _old_hyperparameters(stored).items() if key not in recipe}
    old |= {key: float(x) for key, x in recipe.items() if isinstance(x, config.DefaultRate)}  # LoRA had the same rate.
    old |= {key: x for key, x in _OLD_MESH.items() if recipe.get(key) is None}
    for (key, value), settings in _RECIPES.items():
        if recipe.get(key) == value:
            old |= settings
    kept = {}
    for key, value in old.items():
        if stored.get(key) == value:
            section, _, setting = key.rpartition(".")
            # Under the stage's present name, so that an override in either spelling takes precedence.
            kept[f"{config.stage_in_place_of(section, recipe) or section}.{setting}" if section else key] = value
    kept |= {key: stored[key] for key in _NEW_KEYS if key in stored}
    return kept | {key: stored[key] for key in _FILLED_IN if key in stored and recipe.get(key) is None}


def _with_present_sections(recipe: Settings, overrides: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
    """A recipe and overrides, flat and with `loss.plus` for `loss.terms`, less what they would have replaced."""

    def renamed(settings: Mapping[str, Any]) -> dict[str, Any]:
        terms = [_TERMS.match(key) for key, x in settings.items() if key.endswith(".fn") and x is not None]
        no_main_loss = {f"{found[1]}loss.fn": None for found in terms if found}
        return no_main_loss | {_TERMS.sub(r"\1loss.plus.", key): x for key, x in settings.items()}

    recipe, overrides = flatten(recipe), flatten(overrides)
    # Assigning to `stages.reward_3` replaced the stage in that place, and overriding `loss.fn` replaced `loss.terms`.
    sections = [config.stage_in_place_of(key.removesuffix(".fn"), recipe) for key in recipe if key.endswith(".fn")]
    sections += [key.removesuffix("fn") + "terms" for key, x in overrides.items() if key.endswith("loss.fn") and x]
    replaced = tuple(f"{section}." for section in sections if section)
    return renamed({key: x for key, x in recipe.items() if not key.startswith(replaced)}), renamed(overrides)


def _inherited_by_metrics(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers that metrics took from `loss.terms`, which had precedence over the terms of `loss.plus`."""
    kept = {}
    for key, value in stored.items():
        stream, within = config.split_stream(key)
        function = f"{key.rpartition('.')[0]}.fn"
        had_terms = not stored.get(f"{config.stream_prefix(stream)}loss.fn")
        is_same = settings.get(function) and config.function_name(settings[function]) == stored.get(function)
        if had_terms and within.startswith("metrics.") and is_number(value) and is_same:
            kept[key] = value
    return kept


def _split_stages(settings: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Splits flat settings into those of each stage, by its section, and all others."""
    stages: dict[str, dict[str, Any]] = {}
    others = {}
    for key, value in settings.items():
        if found := _STAGE_KEY.fullmatch(key):
            stages.setdefault(found["section"], {})[found["setting"]] = value
        else:
            others[key] = value
    return stages, others


def _with_numbered_stages(settings: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each named stage the number of its place, and applies to it the keys that were given by that number."""
    stages, others = _split_stages(settings)
    for section, stage in stages.items():
        for key in PLACE_KEYS:
            if f"{section}.{key}_" in stored and f"{key}_" not in stage:  # There `key` is a hyperparameter.
                stage[f"{key}_"] = stage.pop(key, stored[f"{section}.{key}_"])
    for section, stage in list(stages.items()):
        output, order = stage.get("output"), stage.get("order", -1)
        if not (output and is_number(order) and order >= 0 and order % 10 == 0):
            continue
        numbered = f"{section.rpartition('.')[0]}.{output}_{int(order) // 10}"
        changes = stages.get(numbered, {})
        if "output" in changes:  # It has its number already, or two stages claim the place, which is refused later.
            continue
        is_replaced = "fn" in changes and not config.is_same_function(changes["fn"], stage.get("fn"))
        stages[numbered] = {key: x for key, x in stage.items() if not is_replaced or key == "heads"} | changes
        stages[numbered] |= {"output": output, "order": order}
        del stages[section]
    return others | flatten(stages)


def _with_places(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each stage the `output` and `order` that its name stood for."""
    stages, others = _split_stages(settings)
    for section, stage in list(stages.items()):
        name = section.rpartition(".")[2]
        if stage.get("fn") is not None and name not in OPTIONAL_ARRAYS:
            stages[section] = (config.numbered_place(name) or {"output": name}) | stage
        elif "fn" in stage and config.numbered_place(name):
            del stages[section]
    return others | flatten(stages)


def accepts_other_rows(record: Mapping[str, Any], setup: "Setup") -> bool:
    """Whether the rows may differ from the record's only because format 1 misread such data. If so, says that."""
    tables = setup.data.tables
    is_translated = any(x.schemas or not x.has_text_prompts for x in tables)
    has_nested = any(
        isinstance(x, dict) for table in tables for row in table.representatives for x in row.columns.values()
    )
    sets_aside = any(name.startswith("unused_") for table in tables for name in table.columns)
    if record["format_version"] != 1 or not (is_translated or has_nested or sets_aside):
        return False
    say(
        "The rows do not give the tokens that this run began with. If you have not changed the data, that is because "
        "it is read more faithfully now, as CHANGELOG.md describes. The run goes on with the rows as they read now."
    )
    return True


def may_differ(record: Mapping[str, Any], key: str) -> bool:
    """Whether `key` sets aside a column that format 1 ignored, and that is now refused unless it is set aside."""
    return bool(record["format_version"] == 1) and key.startswith("data.columns.unused_")


def lacks_checksums(progress: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's progress is of format 1. That goes by its keys, as its version may be what is damaged."""
    return progress.keys() <= {"format_version", "step", "position", "buffer"}


def has_spare_unembedding(item: Path, abstract: Any) -> bool:
    """Whether a checkpoint's item holds the unread unembedding that format 1 kept for a role that was a classifier."""
    return "unembedding" in (item / "_METADATA").read_text() and "unembedding" not in str(jax.tree.structure(abstract))


def read_program_state(progress: Mapping[str, Any], tokenizers: Mapping[str, RoleTokenizer]) -> dict[Any, Any]:
    """The program's state in a checkpoint's `progress`, with its episodes and replay buffer in their present form.

    The buffer used to be lists of episodes by row: in `progress` itself in format 1, and later in the state.
    """
    state = {}
    if "state" in progress:
        state = from_bytes(base64.b64decode(progress["state"]), tokenizers, _tuples_as_arrays)
    by_row = state.get(REPLAY_BUFFER, {})
    if "buffer" in progress:
        rows = progress["buffer"].items()
        by_row = {int(row): [_replayed(x, tokenizers[POLICY]) for x in entries] for row, entries in rows}
    if not any(isinstance(key, int) for key in by_row):
        return state
    buffer: dict[Any, Any] = {}
    ReplayBuffer(buffer, tokenizers).add(by_row)
    return {**state, REPLAY_BUFFER: buffer}


def _replayed(entry: Mapping[str, Any], tokenizer: RoleTokenizer) -> Episode:
    """An episode of a format 1 buffer. It has no prompt, so it follows that of the group which it joins."""
    episode = given_episode(tokenizer, "", (), Trajectory(**entry["episode"]), None, None)
    return episode.replace(reward=entry["reward"], sampler_logp=entry["sampler_logp"])


def _tuples_as_arrays(episode: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the fields of an episode from an older checkpoint, which has tuples of numbers."""

    def convert(x: Any) -> Any:
        return np.array(x) if isinstance(x, tuple) else x

    arrays = {name: convert(x) for name, x in episode["_arrays"].items()}
    return {"_logp": convert(episode["_logp"]), "_rewards": convert(episode["_rewards"]), "_arrays": arrays}
