"""Builds the method of each stream from a config."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxrl_lm import advantages, metrics, values
from jaxrl_lm import vocabulary as built_in
from jaxrl_lm.config import KEYS, METHOD_SECTIONS, NAME, WEIGHT, flatten, load_function, split_stream, stream_prefix
from jaxrl_lm.data import Example
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.losses import needs_weights
from jaxrl_lm.mdp import decoupled_logp
from jaxrl_lm.signatures import EMPTY, split_signature
from jaxrl_lm.training._binding import (
    CRITIC,
    HEAD_OF,
    OLD,
    POLICY,
    REF,
    ROLES,
    VALUE_START,
    Arrays,
    Bound,
    array_name,
    bind,
    stream_aliases,
)
from jaxrl_lm.training._method import Method, Streams, in_order, inputs_of, output_of

_PARTS = ("priority", "keep", "pick", "replay")
_SUMS = ("terms", "plus")  # The first stands in place of `loss.fn`, and the second is added to it.
_RESERVED = {POLICY, OLD, "sampler", "data", "q", "q2", "mean", "bootstrap"}  # Arrays' names begin with these.


def build_streams(config: ConfigDict) -> Streams:
    """The methods of the default stream and of those under `streams`."""
    return Streams({stream: build_method(config, stream) for stream in ("", *sorted(config.streams))})


def build_method(config: ConfigDict, stream: str = "") -> Method:
    """The method of one stream."""
    roles, trainable = _find_roles(config)
    settings = config.streams[stream] if stream else config
    schedule = {key: settings[key] for key in ("role", "weight", "every")} if stream else {}
    role = schedule.get("role", POLICY)
    aliases = stream_aliases(role, reference_of(config, role))
    own_names = {*map(output_of, settings.stages), *settings.vocabulary}
    binder = _Binder(settings, stream_prefix(stream), {key: x for key, x in aliases.items() if key not in own_names})

    terms = binder.terms()
    losses = [loss for _, loss in terms.values()]
    shared = {key: x for loss in reversed(losses) for key, x in loss.values.items()}
    stages, metrics = in_order(binder.section("stages", {})), binder.section("metrics", shared)
    taken = inputs_of([*stages.values(), *losses]) | {name for metric in metrics.values() for name in metric.required}
    vocabulary = binder.vocabulary(taken - set(map(output_of, stages)))
    selection = {} if stream else bind_selection(config)
    method = Method(stages, terms, metrics, vocabulary, roles, trainable, selection, stream, **schedule)
    _check_heads(config, method)
    method = dataclasses.replace(method, stages=in_order(stages | binder.starts(method)))
    return with_lag(config, method) if config.rollout.max_lag else method


def reference_of(config: ConfigDict, role: str) -> str:
    """The role that `ref` stands for in the streams of `role`. One that starts from other weights has its own."""
    own = f"{role}_{REF}"
    starts_elsewhere = config.roles.get(role, {}).get("path") not in (None, config.model.path)
    return own if role != POLICY and (starts_elsewhere or own in config.roles) else REF


def _find_roles(config: ConfigDict) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Every role that may be asked for, and those that are trained if a loss reads them."""
    if reserved := _RESERVED & set(config.roles):
        raise UserError(f"roles.{min(reserved)} cannot be set: that name is taken.")
    of_streams, references = [], []
    for key, role in flatten(config.streams, "streams.").items():
        is_role = split_stream(key)[1] == "role"
        if not (is_role or key.endswith(".heads")) or role in (None, POLICY):
            continue
        if not NAME.accepts(role) or role in _RESERVED or (is_role and role == REF):
            raise UserError(f"{key} cannot be {role!r}. Give policy, or a name of your own for another role.")
        of_streams.append(role)
        if is_role:
            references.append(reference_of(config, role))
    roles = tuple(dict.fromkeys([*ROLES, *config.roles, *sorted(of_streams), *sorted(references)]))
    by_default = {POLICY, CRITIC, *of_streams} - {REF}
    return roles, tuple(x for x in roles if _is_trainable(config.roles.get(x, {}), x in by_default))


def _is_trainable(settings: Mapping[str, Any], by_default: bool) -> bool:
    follows = settings.get("follow_rate") or settings.get("copy_every") or settings.get("follows")
    return by_default and not follows if settings.get("trained") is None else settings["trained"]


@dataclasses.dataclass(frozen=True)
class _Binder:
    """Binds the functions of one stream."""

    settings: ConfigDict  # With the sections `loss`, `stages`, `metrics` and `vocabulary`.
    prefix: str  # Of the stream's keys.
    aliases: Mapping[str, str]

    def _bind(self, section: str, settings: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Bound:
        inherited = {**(inherited or {}), "heads": self.settings.loss.get("heads")}
        return bind(self.prefix + section, settings, inherited, self.aliases)

    def terms(self) -> dict[str, tuple[Any, Bound]]:
        """The weight and the loss of each term."""
        loss, section = self.settings.loss.to_dict(), f"{self.prefix}loss"
        loss.pop("heads", None)
        terms, plus = ({k: dict(x) for k, x in loss.pop(part, {}).items() if x != {"fn": None}} for part in _SUMS)
        if terms and (other := next((key for key, x in loss.items() if x is not None), None)):
            raise UserError(
                f"{section}.{other} and {section}.terms are both set. "
                f"In a weighted sum, set {section}.terms.NAME.{other}."
            )
        if self.prefix and not terms and loss.get("fn") is None:
            raise UserError(f"{section}.fn is not set. Give the stream a loss, or a recipe as {self.prefix}recipe.")
        self._check_beta()
        weighted = {"": (1.0, self._bind("loss", loss))} if not terms else {}
        for part, entries in zip(_SUMS, (terms, plus), strict=True):
            for name, settings in entries.items():
                if name in weighted:
                    raise UserError(f"{section}.terms.{name} and {section}.plus.{name} have the same name. Rename one.")
                weight = settings.pop("weight", 1.0)
                if not WEIGHT.accepts(weight):
                    raise UserError(f"{section}.{part}.{name}.weight must be {WEIGHT.expected}, not {weight!r}.")
                weighted[name] = weight, self._bind(f"loss.{part}.{name}", settings)
        return weighted

    def _check_beta(self) -> None:
        """Points to the KL strength of a method that has it in a stage, and not in its loss."""
        loss, key = self.settings.loss, f"{self.prefix}loss.fn"
        elsewhere = [x for x in flatten(self.settings.stages, f"{self.prefix}stages.") if x.endswith(".beta")]
        if not (elsewhere and "beta" in loss and loss.get("fn")):
            return
        if "beta" not in split_signature(load_function(loss.fn, key), key)[1]:
            raise UserError(f"This method's loss has no beta, because its KL term is in a stage. Set {elsewhere[-1]}.")

    def section(self, section: str, inherited: Mapping[str, Any]) -> dict[str, Bound]:
        """The stages or the metrics that are set, less the stages that say where values start."""
        entries = {name: x for name, x in self.settings[section].to_dict().items() if x != {"fn": None}}
        if section == "stages":
            entries = {name: x for name, x in entries.items() if name not in values.__all__}
        return {name: self._bind(f"{section}.{name}", x, inherited) for name, x in entries.items()}

    def vocabulary(self, taken: Collection[str]) -> dict[str, Bound]:
        """The functions of logits that are taken. A built-in one needs no entry in the config."""
        given = self.settings.vocabulary.to_dict()
        entries = {name: x for name, x in given.items() if any(value is not None for value in x.values())}
        if unused := sorted(entries.keys() - set(taken)):
            raise UserError(f"{self.prefix}vocabulary.{unused[0]} is set, but nothing takes {unused[0]}. Remove it.")
        for name in set(built_in.__all__) & set(taken):
            entries[name] = {"fn": f"{built_in.__name__}:{name}"} | entries.get(name, {})
        return {name: self._bind(f"vocabulary.{name}", entries[name]) for name in sorted(entries)}

    def starts(self, method: Method) -> dict[str, Bound]:
        """The stages that say where values start, for functions that take them and for heads that learn returns."""
        functions = [*method.losses, *method.stages.values()]
        needed = inputs_of(method.functions)
        if method.roles_with_trained_heads and "reward" in inputs_of(functions):
            needed.add(VALUE_START)
        # A function that takes `turn` discounts once a turn, so its gamma says little about the return at a token.
        discounting = [x for x in functions if "gamma" in x.values and "turn" not in x.inputs]
        inherited = {"gamma": discounting[0].values["gamma"]} if discounting else {}
        bound = {}
        for name in values.__all__:
            settings = {"fn": f"{values.__name__}:{name}"} | dict(self.settings.stages.get(name, {}))
            if name in needed and settings["fn"] is not None:
                bound[name] = bind(f"{self.prefix}stages.{name}", settings, inherited, self.aliases)
        return bound


def _check_heads(config: ConfigDict, method: Method) -> None:
    for key, role in flatten(config).items():
        stream, within = split_stream(key)
        is_setting = stream == method.stream and within.startswith(METHOD_SECTIONS) and key.endswith(".heads")
        if is_setting and role not in (None, POLICY):
            heads = {array_name(role, name) for name, head in HEAD_OF.items() if head}
            if not heads & inputs_of(method.functions):
                raise UserError(f"{key} is set, but would have no effect: nothing takes a head. Set it to None.")


def bind_selection(config: ConfigDict) -> dict[str, Bound]:
    """By part, for the parts that have a function."""
    bound = {}
    for part, settings in config.selection.to_dict().items():
        section = f"selection.{part}"
        if part not in _PARTS:
            raise UserError(f"Unknown config key {section}.{did_you_mean(part, _PARTS)} Use: {', '.join(_PARTS)}.")
        fixed = {key: KEYS[name].default for key in settings if (name := f"{section}.{key}") in KEYS}
        if settings["fn"] is not None:
            bound[part] = bind(section, {key: x for key, x in settings.items() if key == "fn" or key not in fixed})
            if any(
                map(callable, (x for key, x in bound[part].values.items() if not callable(bound[part].defaults[key])))
            ):
                raise UserError(f"The hyperparameters of {section} cannot be schedules.")
        elif given := [key for key, x in settings.items() if x != fixed.get(key)]:
            raise UserError(f"{section}.{given[0]} is set, but would have no effect: {section}.fn is not. Remove it.")
    if config.source == "data" and (part := min(bound.keys() - {"priority"}, default="")):
        raise UserError(f"selection.{part} chooses among samples. Set --config.source=policy, or its fn to None.")
    return bound


_OTHER_PROGRAMS = ("rollout.fn", "env.fn", "auxiliary", "selection.pick.fn", "selection.replay.fn")
_WEIGHT_INPUTS = ("logp", "old_logp", "sampler_logp", "mask")
_HOW_TO_CHOOSE = (
    "Set rollout.lag_weights=true to multiply each action's gradient by old / sampler, which suits a sum over actions, "
    "or false if the method holds for samples of any policy or corrects for them itself."
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Decoupled(Bound):
    """A loss that gets `decoupled_logp` as its `logp`."""

    loss: Bound

    def __call__(self, arrays: Arrays) -> Any:
        return self.loss(arrays | {"logp": decoupled_logp(*(arrays[name] for name in _WEIGHT_INPUTS))})


def with_lag(config: ConfigDict, method: Method) -> Method:
    """The method with importance weights on the losses that need them, and with metrics that allow for the lag."""
    _check_program(config, method)
    terms = {
        name: (weight, _decoupled(loss) if _is_weighted(config, method, loss) else loss)
        for name, (weight, loss) in method.terms.items()
    }
    own = {"rollout.max_lag": bind("rollout.max_lag", {"fn": metrics.lags})}
    for name, metric in method.metrics.items():
        is_replaced = metric.fn is metrics.on_policy and config.source == POLICY
        own[name] = bind(metric.section, {"fn": metrics.stale_samples}) if is_replaced else metric
    method = dataclasses.replace(method, terms=terms, metrics=own)
    return method.requiring(metrics.stale_samples, "old_logp") if config.passes * config.minibatches > 1 else method


def _check_program(config: ConfigDict, method: Method) -> None:
    causes = [f"{key} is set" for key in _OTHER_PROGRAMS if config[key] is not None]
    causes += [f"this method takes {name}" for name in ("ref_rewards", "segment_value") if name in method.from_source]
    if config.source == "data" and not causes:
        causes.append("with source=data nothing is sampled")
    if causes:
        raise UserError(
            f"rollout.max_lag carries only the plain samples of the default program, but {causes[0]}. "
            "Set rollout.max_lag to 0."
        )


def check_columns(examples: Iterable[Example]) -> None:
    """Refuses rows whose columns a checkpoint would change. Only those that are given in Python can have such."""
    for row in (example.row for example in examples):
        for name, value in row.columns.items():
            if not all(map(_is_plain, jax.tree.leaves(value))):
                raise UserError(
                    f"With rollout.max_lag, checkpoints hold rows, but the column {name} of row {row.number} is "
                    f"{value!r:.60}. Use numbers and text, in lists and dictionaries."
                )


def _is_plain(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, str | bytes | int | float)


def _is_weighted(config: ConfigDict, method: Method, loss: Bound) -> bool:
    if "logp" not in loss.inputs:
        return False
    if config.rollout.lag_weights is not None:
        return bool(config.rollout.lag_weights)
    is_needed = needs_weights(loss.fn, loss.inputs)
    if is_needed is None:
        raise UserError(
            f"{loss} may assume that its samples are of the present policy, and with rollout.max_lag they are not. "
            f"{_HOW_TO_CHOOSE} If neither is so, set rollout.max_lag to 0."
        )
    if is_needed and config.source != POLICY:
        raise UserError(
            f"With source={config.source}, weights for rollout.max_lag would also correct for that role, which {loss} "
            f"does not do without a lag. {_HOW_TO_CHOOSE}"
        )
    if not is_needed or "advantage" not in loss.inputs:
        return is_needed
    stages = [x for x in method.stages.values() if "sampler_logp" in x.inputs and x.fn is not advantages.sampler_mask]
    for stage in stages:
        if stage.fn is not advantages.sampler_correction:
            raise UserError(f"{stage} takes sampler_logp, so it may correct for rollout.max_lag. {_HOW_TO_CHOOSE}")
    return not stages


def _decoupled(loss: Bound) -> Bound:
    inputs = {**loss.inputs, **dict.fromkeys(_WEIGHT_INPUTS, EMPTY)}
    return _Decoupled(loss.section, loss.name, loss.fn, inputs, loss.defaults, loss.values, loss)
