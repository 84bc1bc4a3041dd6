"""Lets a run that was stored in format 1 go on with the settings that it began with, although defaults have changed.

Its record says what each setting was, but not whether the user chose it. So the tables here list the defaults that have
changed, and a run keeps each of those that it had, unless an override says otherwise.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flax.traverse_util import unflatten_dict

from jaxrl_lm import values
from jaxrl_lm.config import KEYS, LINK, DefaultRate, flatten, is_same_function
from jaxrl_lm.errors import say
from jaxrl_lm.rollouts import REPLAY_BUFFER, Episode, ReplayBuffer, RoleTokenizer, given_episode
from jaxrl_lm.runtime import Trajectory
from jaxrl_lm.training._binding import POLICY

if TYPE_CHECKING:
    from jaxrl_lm.training._setup import Setup


_LOSS, _REWARD = "jaxrl_lm.losses:", "jaxrl_lm.rewards:"
# The values that leave a run as it was without these keys.
_NEW_KEYS: dict[str, Any] = {"optimizer.by_layer": False, "data.keep_pair_order": True, "rollout.max_lag": 0}
_NEW_KEYS |= {f"stages.{name}.fn": None for name in values.__all__}
# Keys that a run fills in where they are None.
_FILLED_IN = ("max_length", "max_new_tokens", "data.chat", "reward.output")
_OLD_MESH = {"mesh.data": 1, "mesh.fsdp": -1, "mesh.tensor": 1}
# By function, the hyperparameters that are new or have another default, with the values that they had.
_HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    f"{_LOSS}alpha_dpo": {"convention": "trl"},
    f"{_LOSS}discopop": {"tau": 0.05},
    f"{_LOSS}repo": {"kl_on_replayed": True},
    f"{_LOSS}wpo": {"cap": False},
    "jaxrl_lm.advantages:gae": {"bootstrap": True},
    "jaxrl_lm.advantages:qae": {"eps": 1e-8, "ddof": 0, "interpolate": False},
}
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
    ("stages.reward_1.fn", f"{_REWARD}z_score"): {"stages.reward_1.fn": None, "loss.beta": 0.05},
}


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """The record with a value for each key that is newer than it."""
    if record["format_version"] != 1:
        return record
    config = flatten(record["config"])
    config = _NEW_KEYS | {"data.chat": False} | _old_hyperparameters(config) | config
    return record | {"config": unflatten_dict(config, sep="."), "first_format_version": 1}


def _old_hyperparameters(config: Mapping[str, Any]) -> dict[str, Any]:
    functions = {key.removesuffix("fn"): x for key, x in config.items() if key.endswith(".fn")}
    return {section + key: x for section, fn in functions.items() for key, x in _HYPERPARAMETERS.get(fn, {}).items()}


def with_stored_defaults(
    record: Mapping[str, Any], recipe: dict[str, Any], overrides: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flat recipe and overrides, changed so that they resolve as they did when the run began."""
    stored = flatten(record["config"])
    had_no_bound = stored.get("selection.replay.fn") and stored.get(_REPLAY_BOUND) is None
    if had_no_bound and recipe.get(_REPLAY_BOUND) in (None, KEYS[_REPLAY_BOUND].default):
        overrides = {_REPLAY_BOUND: None} | overrides  # In any format, the run may be older than the bound.
    if record.get("first_format_version") != 1:
        return recipe, overrides
    old = {key: x for key, x in _old_hyperparameters(stored).items() if key not in recipe}
    old |= {key: float(x) for key, x in recipe.items() if isinstance(x, DefaultRate)}  # LoRA had the same rate.
    old |= {key: x for key, x in _OLD_MESH.items() if recipe.get(key) is None}
    for (key, value), settings in _RECIPES.items():
        if recipe.get(key) == value:
            old |= settings
    kept = {key: x for key, x in old.items() if stored.get(key) == x}
    kept |= {key: stored[key] for key in _NEW_KEYS if key in stored}
    kept |= {key: stored[key] for key in _FILLED_IN if key in stored and recipe.get(key) is None}

    # In format 1 an override could take the place of a recipe's link.
    links = [key for key in overrides if LINK.fullmatch(key) and not is_same_function(overrides[key], recipe.get(key))]
    sections = tuple(key.removesuffix("fn") for key in links)
    return {key: x for key, x in recipe.items() if not key.startswith(sections)}, kept | overrides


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


def upgrade_program_state(
    state: Mapping[Any, Any], progress: Mapping[str, Any], tokenizers: Mapping[str, RoleTokenizer]
) -> dict[Any, Any]:
    """A program's state with the replay buffer in its present form.

    It used to be lists of episodes by row: in the checkpoint's `progress` in format 1, and later in the state.
    """
    by_row = state.get(REPLAY_BUFFER, {})
    if "buffer" in progress:
        rows = progress["buffer"].items()
        by_row = {int(row): [_replayed(x, tokenizers[POLICY]) for x in entries] for row, entries in rows}
    if not any(isinstance(key, int) for key in by_row):
        return dict(state)
    buffer: dict[Any, Any] = {}
    ReplayBuffer(buffer, tokenizers).add(by_row)
    return {**state, REPLAY_BUFFER: buffer}


def _replayed(entry: Mapping[str, Any], tokenizer: RoleTokenizer) -> Episode:
    """An episode of a format 1 buffer. It has no prompt, so it follows that of the group which it joins."""
    episode = given_episode(tokenizer, "", (), Trajectory(**entry["episode"]), None, None)
    return episode.replace(reward=entry["reward"], sampler_logp=entry["sampler_logp"])
