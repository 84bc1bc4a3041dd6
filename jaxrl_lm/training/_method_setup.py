"""Builds the method of each stream from a config."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm import values
from jaxrl_lm import vocabulary as built_in
from jaxrl_lm.config import METHOD_SECTIONS, NAME, WEIGHT, flatten, load_function, split_stream, stream_prefix
from jaxrl_lm.errors import UserError
from jaxrl_lm.signatures import split_signature
from jaxrl_lm.training._arrays import CRITIC, HEAD_OF, OLD, POLICY, REF, ROLES, VALUE_START, array_name, stream_aliases
from jaxrl_lm.training._binding import Bound, bind
from jaxrl_lm.training._chains import in_order, output_of
from jaxrl_lm.training._lag import with_lag
from jaxrl_lm.training._method import Method, Streams, inputs_of
from jaxrl_lm.training._selection import bind_selection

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
