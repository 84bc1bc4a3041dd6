"""Roles: named parameter trees that are trained, frozen, averaged or copied every few steps."""

import dataclasses
import functools
import graphlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from jaxrl_lm.config import flatten
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import (
    ADAPTER_CONFIG,
    Params,
    adapter_and_heads,
    base_params,
    cast_matrices,
    check_classifier_use,
    combine_params,
    find_lora,
    init_lora_factors,
    load_backbone,
    load_heads,
    load_lora_factors,
    locate_model,
    stored_heads,
)
from jaxrl_lm.runtime import (
    Model,
    check_same_tokens,
    describe_model,
    load_weights,
    shardings_of,
    with_heads,
    with_shardings,
)
from jaxrl_lm.training._binding import HEAD_OF, POLICY, REF
from jaxrl_lm.training._method import Method, Streams
from jaxrl_lm.training._method_setup import reference_of


@dataclasses.dataclass(frozen=True, eq=False)
class Role:
    path: str
    model: Model  # With abstract float32 parameters.
    whole: bool = False  # Whether it is kept in float32 although it is not averaged: it is trained or exported.
    follows: str | None = None
    follow_rate: float | None = None  # The share of the way to that role that it moves after each step.
    copy_every: int | None = None
    momentum: float | None = None  # A copy overshoots by this share of the leader's change since the last one.
    anchor: str | None = None  # The role that holds the leader as it was then.
    base: str | None = None  # With LoRA, the model whose frozen weights it shares with other roles.
    new_heads: tuple[str, ...] = ()  # Those of its heads that `path` does not hold.

    def own(self, params: Params) -> Params:
        """The leaves that are this role's alone. Only they are trained, moved and checkpointed."""
        return adapter_and_heads(params) if self.base else params

    def _store(self, params: Params) -> Params:
        """Small changes would vanish in bfloat16, so only weights that make none are kept in the compute dtype."""
        is_exact = (self.whole or self.follow_rate) and not self.base
        return params if is_exact else cast_matrices(params, self.model.decoder.dtype)

    def abstract_params(self) -> Params:
        return with_shardings(jax.eval_shape(self._store, self.model.params), shardings_of(self.model.params))

    def load(self, seed: int = 0) -> Params:
        """The role's own leaves, as a run begins."""
        if not self.base:
            return self._store(load_weights(self.path, self.model, seed))
        folder, config, abstract = locate_model(self.path), self.model.decoder.config, self.model.params
        check_classifier_use(folder, config, abstract)
        own = {"heads": load_heads(folder, config, abstract["heads"], seed)} if "heads" in abstract else {}
        if (folder / ADAPTER_CONFIG).is_file():
            return own | load_lora_factors(folder, config, abstract)
        return own | (init_lora_factors(abstract, seed) if find_lora(abstract) else {})

    def with_value_start(self, params: Params, start: jax.Array) -> Params:
        """The parameters with `start` added to the bias of each new head. A classifier's head has no bias."""
        heads = {}
        for name in self.new_heads:
            if (bias := params["heads"][name].get("bias")) is not None:
                heads[name] = {"bias": jax.jit(_add_if_finite, out_shardings=bias.sharding)(bias, start)}
        return combine_params(params, {"heads": heads})

    def abstract_base(self) -> Params:
        return base_params(self.abstract_params())

    def load_base(self) -> Params:
        assert self.base is not None
        return load_backbone(locate_model(self.base), self.model.decoder.config, self.abstract_base())

    def follow(self, own: Params, params: Mapping[str, Params], step: int) -> Params:
        """The role's parameters once step number `step` has led to `params`. `own` may be used up."""
        if self.follows and (self.follow_rate or (self.copy_every and step % self.copy_every == 0)):
            anchor = self.own(params[self.anchor]) if self.anchor else None
            return combine_params(own, self._move(self.own(own), self.own(params[self.follows]), anchor))
        return own

    @functools.cached_property
    def _move(self) -> Any:
        def move(own: Params, leader: Params, anchor: Params | None) -> Params:
            leader = {
                key: {name: leader[key][name] for name in x} if key == "heads" else leader[key]
                for key, x in own.items()
            }
            if self.momentum:
                return self._store(optax.tree.add_scale(leader, self.momentum, optax.tree.sub(leader, anchor)))
            if not self.follow_rate:
                return self._store(jax.tree.map(jax.numpy.copy, leader))
            # In this form a weight that equals the leader's stays exactly so.
            return optax.tree.add_scale(own, self.follow_rate, optax.tree.sub(leader, own))

        layout = shardings_of(self.own(self.model.params))
        return jax.jit(move, donate_argnums=0, keep_unused=True, out_shardings=layout)


def _add_if_finite(x: jax.Array, term: jax.Array) -> jax.Array:
    return x + jax.numpy.where(jax.numpy.isfinite(term), term, 0)


def on_bases(
    roles: Mapping[str, Role], own: Mapping[str, Params], get_base: Callable[[Role], Params] = Role.load_base
) -> dict[str, Params]:
    """The whole parameters of each role, from its own leaves. Roles with the same base get the very same arrays."""
    bases: dict[Any, Params] = {}

    def whole(role: Role, own: Params) -> Params:
        if (key := (role.base, role.model.decoder.config)) not in bases:
            bases[key] = get_base(role)
        return combine_params(role.model.params, bases[key], own)

    return {name: whole(role, own[name]) if role.base else own[name] for name, role in roles.items()}


def follow(roles: Mapping[str, Role], params: Mapping[str, Params], step: int) -> dict[str, Params]:
    """The parameters of all roles after `step`. Each moves by the others as they were before any moved."""
    readers = {name: [x for x, role in roles.items() if name in (role.follows, role.anchor)] for name in roles}
    order = graphlib.TopologicalSorter(readers).static_order()  # A move uses up the role's own arrays.
    moved = {name: roles[name].follow(params[name], params, step) for name in order}
    return {name: moved[name] for name in roles}


def first_leader(roles: Mapping[str, Role], name: str) -> str:
    """The role that `name` follows, directly or through others, or else itself."""
    while leader := roles[name].follows:
        name = leader
    return name


def build_roles(config: ConfigDict, policy: Model, streams: Streams, sampled: Collection[str]) -> dict[str, Role]:
    """The policy, and each other role that is read or `sampled` from, with the heads that are read of it.

    A rollout program may use any role, so with one, all under `roles` are there, and frozen ones have all their heads.
    """
    given = {name: _given(x) for name, x in config.roles.items()}
    for_program = [name for name, own in given.items() if own and config.rollout.fn is not None]
    heads: dict[str, set[str | None]] = {name: set() for name in (POLICY, *sampled)}
    heads |= {name: {HEAD_OF[x] for x in readouts} for name, readouts in streams.readouts.items()}
    heads |= {name: set() for name in (*(x.role for x in streams), *for_program) if name not in heads}
    settings: dict[str, dict[str, Any]] = {name: {} for name in heads} | given
    for method in streams:
        reference = reference_of(config, method.role)
        if reference != REF and reference in heads and not _leader(settings[reference]):
            settings[reference].setdefault("path", settings[method.role].get("path", config.model.path))
    copying = {name: own["copy_every"] for name, own in settings.items() if "copy_every" in own and name in heads}
    for name, own in settings.items():
        if lags := own.get("follows") in copying and not _leader(own):
            own["copy_every"] = copying[own["follows"]]
        _check(name, own, needed=name in heads, trained=streams.trained, lags=lags)
    if "ref_rewards" in streams.names and (REF in streams.trained or _leader(settings.get(REF, {}))):
        raise UserError("ref_rewards are drawn once for each row, so the role ref must stay frozen.")

    roles = {}
    for name, needed in heads.items():
        own, leader = settings[name], _leader(settings[name])
        path = own.get("path", settings.get(leader or "", {}).get("path", config.model.path))
        if not (leader or "path" in own or name in (POLICY, REF, *streams.trained)):
            raise UserError(
                f"The role {name} is frozen and has no weights of its own. Set --config.roles.{name}.path=..., or let "
                f"it follow a trained role with roles.{name}.follow_rate or roles.{name}.copy_every."
            )
        model = policy if path == config.model.path else _describe(path, policy, config)
        wanted = needed.union(*(heads[x] for x in heads if _leader(settings[x]) == name)) - {None}
        keeps_heads = name in for_program and not leader and name not in streams.trained
        new: set[str | None] = set()
        if (wanted or keeps_heads) and not policy._shapes_only:
            stored = set(stored_heads(locate_model(path)))
            new = wanted - stored
            wanted |= stored if keeps_heads else set()
        untrained = (needed & new) - {HEAD_OF[x] for x in streams.trained_readouts.get(leader or name, ())}
        if untrained:
            head = min(filter(None, untrained))
            raise UserError(f"The {head} head of {name} is read but no loss trains it, and {path} has no such head.")
        roles[name] = Role(
            path,
            with_heads(model, sorted(filter(None, wanted))),
            whole=name in (POLICY, *streams.trained),
            follows=leader,
            follow_rate=own.get("follow_rate"),
            copy_every=own.get("copy_every"),
            new_heads=tuple(sorted(filter(None, new))),
        )
        if own.get("momentum"):
            roles[anchor := f"{name}_anchor"] = dataclasses.replace(roles[name], whole=True)
            roles[name] = dataclasses.replace(roles[name], momentum=own["momentum"], anchor=anchor)
    for name, role in roles.items():
        if role.follows and role.model.decoder.config != roles[role.follows].model.decoder.config:
            raise UserError(f"roles.{name} follows {role.follows}, so its path must have that role's architecture.")
    for method in streams:
        # An evaluation reads the default stream's episodes with the reference, if there is one.
        _check_tokens(config, roles, method, () if method.stream else [*sampled, *roles.keys() & {REF}])
    return roles


def _describe(path: str, policy: Model, config: ConfigDict) -> Model:
    model = describe_model(path, policy.mesh, config.compute_dtype, config.model.remat, shapes_only=policy._shapes_only)
    model.tokenizer.date = policy.tokenizer.date  # A chat template may print it, and a resumed run must not notice.
    return model


def _check_tokens(config: ConfigDict, roles: Mapping[str, Role], method: Method, others: Collection[str]) -> None:
    """Checks that each role that a stream reads, and each of the `others`, knows the tokens of the stream's role."""
    owner = roles[method.role]
    for name in dict.fromkeys([*others, *map(method.holder, method.readouts)]):
        if roles[name].path == owner.path == config.model.path:
            continue
        if method.role != POLICY and not _knows_tokens(roles[name].model, owner.model):
            raise UserError(
                f"The stream {method.stream} reads the role {name}, which has another vocabulary than the stream's "
                f"role, {method.role}. Set roles.{name}.path to a model with the same tokenizer."
            )
        check_same_tokens(owner.model, roles[name].model, config.max_length, f"roles.{name}.path")


def _knows_tokens(reader: Model, writer: Model) -> bool:
    is_large_enough = reader.decoder.config.vocab_size >= writer.decoder.config.vocab_size
    return is_large_enough and writer.tokenizer.has_same_ids(reader.tokenizer)


def _given(section: ConfigDict) -> dict[str, Any]:
    return {key: x for key, x in flatten(section).items() if x is not None}


def _leader(settings: Mapping[str, Any]) -> str | None:
    return settings.get("follows", POLICY) if settings.get("follow_rate") or settings.get("copy_every") else None


def _check(name: str, own: Mapping[str, Any], needed: bool, trained: Collection[str], lags: bool) -> None:
    leader = _leader(own)
    if own and not needed:
        keys = ", ".join(f"roles.{name}.{key}" for key in own)
        raise UserError(
            f"roles.{name} is set, but nothing takes a readout of it, such as {name}_logp. Set to None: {keys}."
        )
    if own.get("follow_rate") and own.get("copy_every"):
        raise UserError(f"roles.{name} sets both follow_rate and copy_every. Keep one.")
    if "follows" in own and not leader:
        raise UserError(f"roles.{name}.follows needs roles.{name}.follow_rate or roles.{name}.copy_every.")
    if "momentum" in own and "copy_every" not in own:
        raise UserError(f"roles.{name}.momentum needs roles.{name}.copy_every.")
    if leader and ((leader not in trained and not lags) or name in trained):
        raise UserError(
            f"roles.{name} can only follow another role that is trained, and not be trained itself. "
            f"Set roles.{name}.follows to one of: {', '.join(trained)}."
        )
    if name not in trained and (own.get("trained") or any(key.startswith("optimizer.") for key in own)):
        raise UserError(f"roles.{name} has settings for training, but it is frozen, or no loss takes a readout of it.")
