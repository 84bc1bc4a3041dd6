"""Every config key with a fixed name: its default, what it accepts, and whether a resumed run may change it."""

import enum

import jax

from jaxrl_lm.config import _keys_data, _keys_env, _keys_reward, _keys_selection
from jaxrl_lm.config._kinds import (
    AMOUNT,
    AXIS,
    COUNT,
    DATA,
    FLAG,
    FUNCTION,
    IDS,
    LENGTH,
    MODEL,
    NAME,
    NAMES,
    NATURAL,
    NOT_NEGATIVE,
    POSITIVE,
    RATE,
    SECONDS,
    SHARE,
    TEXT,
    WEIGHT,
    Key,
    Kind,
    one_of,
)
from jaxrl_lm.models import EXPORT_DTYPES


class Purpose(enum.IntEnum):
    """What a random key is for. It is folded from the seed, one of these, and the step."""

    SAMPLING, STAGES, LOSS, EVALUATION = range(4)

    def key(self, seed: int, number: int) -> jax.Array:
        """The key for this purpose at a step or an update."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), self), number)


KEYS = {
    "source": Key("data", NAME),
    "seed": Key(0, NATURAL),
    "steps": Key(None, COUNT, may_change=True),
    "epochs": Key(None, COUNT, may_change=True),
    "schedule_steps": Key(None, COUNT, may_change=True),
    "batch_size": Key(8, COUNT),
    "group_size": Key(1, Kind(f"{COUNT.expected}, or None", lambda x: x is None or COUNT.accepts(x))),
    "ref_samples": Key(8, COUNT),
    "auxiliary": Key(None, one_of("mismatched", "greedy", "reference", "mixture")),
    "mixture": Key(0.5, SHARE),
    "passes": Key(1, COUNT),
    "minibatches": Key(1, COUNT),
    "critic_warmup": Key(0, NATURAL),
    "max_length": Key(None, LENGTH),
    "max_new_tokens": Key(None, COUNT),
    "temperature": Key(1.0, Kind("above 0 (eval.temperature=0 evaluates greedily)", POSITIVE.accepts)),
    "stop_ids": Key(None, IDS),
    "step_separator": Key(None, Kind("some text", lambda x: isinstance(x, str) and x != "", is_text=True)),
    "compute_dtype": Key("bfloat16", one_of("bfloat16", "float32")),
    "export_dtype": Key("float32", one_of(*EXPORT_DTYPES), may_change=True),
    "checkpoint_every": Key(100, COUNT, may_change=True),
    "checkpoint_minutes": Key(15, NOT_NEGATIVE, may_change=True),
    "keep_checkpoints": Key(3, COUNT, may_change=True),
    "allow_changed_code": Key(False, FLAG, may_change=True),
    "no_gradient_steps": Key(20, NATURAL, may_change=True),
    "model.path": Key(None, MODEL),
    "model.remat": Key(None, FLAG, may_change=True),
    "lora.rank": Key(None, COUNT),
    "lora.alpha": Key(None, POSITIVE),
    "lora.targets": Key(None, NAMES),
    "data.path": Key(None, DATA),
    "data.shuffle": Key(True, FLAG),
    "mesh.data": Key(None, AXIS, may_change=True),
    "mesh.fsdp": Key(None, AXIS, may_change=True),
    "mesh.tensor": Key(None, AXIS, may_change=True),
    "microbatch.rows": Key(None, COUNT, may_change=True),
    "microbatch.length": Key(None, COUNT, may_change=True),
    "rollout.fn": Key(None, FUNCTION),
    "rollout.slots": Key(None, COUNT, may_change=True),
    "rollout.timeout": Key(600, SECONDS, may_change=True),
    "rollout.max_calls": Key(10_000, COUNT, may_change=True),
    "rollout.max_actions": Key(None, COUNT, may_change=True),
    "rollout.max_lag": Key(0, NATURAL),
    "rollout.lag_weights": Key(None, FLAG),
    "loss.fn": Key(None, FUNCTION),
    "optimizer.fn": Key(None, FUNCTION),
    "optimizer.learning_rate": Key(1e-5, RATE),
    "optimizer.schedule": Key("constant", one_of("constant", "linear", "cosine")),
    "optimizer.warmup_fraction": Key(0.0, SHARE),
    "optimizer.max_grad_norm": Key(1.0, Kind("above 0, or None", lambda x: x is None or POSITIVE.accepts(x))),
    "optimizer.by_layer": Key(True, FLAG),
    **_keys_data.KEYS,
    **_keys_reward.KEYS,
    **_keys_env.KEYS,
    **_keys_selection.KEYS,
    "eval.path": Key(None, DATA),
    "eval.holdout": Key(None, AMOUNT),
    "eval.every": Key(100, COUNT, may_change=True),
    "eval.samples": Key(4, NATURAL, may_change=True),
    "eval.temperature": Key(None, NOT_NEGATIVE),
    "logging.progress": Key(True, FLAG, may_change=True),
    "logging.tensorboard": Key(True, FLAG, may_change=True),
    "logging.profile_step": Key(None, COUNT, may_change=True),
    "logging.wandb_project": Key(None, TEXT, may_change=True),
}
# The keys of `roles.NAME`. None means not set.
ROLE_KEYS = {
    "path": Key(None, MODEL),
    "trained": Key(None, FLAG),
    "follows": Key(None, NAME),
    "follow_rate": Key(None, SHARE),
    "copy_every": Key(None, COUNT),
    "momentum": Key(None, NOT_NEGATIVE),
    **{name: Key(None, key.kind) for name, key in KEYS.items() if name.startswith("optimizer.")},
}
# The keys of `streams.NAME`. It also has the sections of a method, as the top level does.
STREAM_KEYS = {
    "role": Key("policy", NAME),
    "weight": Key(1, WEIGHT),
    "every": Key(1, COUNT),
    "recipe": Key(None, Kind("a recipe's name or file", TEXT.accepts, is_text=True)),
}
METHOD_SECTIONS = ("loss", "stages", "metrics", "vocabulary")
# `data.columns.NAME` is the data's own name for the column NAME.
COLUMNS = "data.columns."
_COLUMN = Key(None, Kind("the name of a column", lambda x: isinstance(x, str) and x != "", is_text=True))
# Sections whose other keys are named by a function's signature, and are checked against it.
FUNCTION_SECTIONS = (*METHOD_SECTIONS, "optimizer", "selection", "env", "rollout")


def stream_prefix(stream: str) -> str:
    """What the keys of a stream begin with. Those of the default stream, whose name is empty, are at the top level."""
    return f"streams.{stream}." if stream else ""


def split_stream(name: str) -> tuple[str, str]:
    """The stream that a key belongs to, and the key within that stream."""
    section, *rest = name.split(".", 2)
    if section == "streams" and len(rest) == 2 and rest[0].isidentifier():
        return rest[0], rest[1]
    return "", name


def find_key(name: str) -> Key | None:
    """The key of this name, unless it is unknown or a function's signature names it."""
    stream, within = split_stream(name)
    if stream:
        return KEYS[within] if within == "loss.fn" else STREAM_KEYS.get(within)
    if key := _keys_data.template_key(name):
        return key
    section, *rest = name.split(".")
    if name.startswith(COLUMNS):
        return _COLUMN if name.removeprefix(COLUMNS).isidentifier() else None
    return ROLE_KEYS.get(".".join(rest[1:])) if section == "roles" else KEYS.get(name) or _keys_reward.term_key(name)


def may_change(name: str) -> bool:
    """Whether a resumed run may have another value for this key."""
    return split_stream(name)[1].startswith("metrics.") or (name in KEYS and KEYS[name].may_change)
