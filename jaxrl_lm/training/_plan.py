"""Everything about a run that can be worked out, and checked, before the policy's weights are read."""

import dataclasses
import datetime
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxrl_lm import metrics
from jaxrl_lm.config import sections, template_variables
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.models import trainable_params
from jaxrl_lm.runtime import Buckets, Model, TrajectoryGroup, choose_buckets, device_memory, longest_path
from jaxrl_lm.training._adapters import with_adapters
from jaxrl_lm.training._binding import OLD, POLICY
from jaxrl_lm.training._checks import check_batch, check_frozen_heads, check_signatures, check_trains
from jaxrl_lm.training._dataset import Dataset, build_dataset, read_tables, settle_data_chat
from jaxrl_lm.training._fitting import Fit, choose_fit
from jaxrl_lm.training._method import Method, Streams, inputs_of
from jaxrl_lm.training._method_setup import build_streams
from jaxrl_lm.training._optimizer import Optimizer, build_optimizer, role_settings
from jaxrl_lm.training._policy import describe_policy
from jaxrl_lm.training._programs import sampled_roles
from jaxrl_lm.training._rewards import settle_reward, use_default_reward
from jaxrl_lm.training._roles import Role, build_roles
from jaxrl_lm.training._rollouts import Rollouts
from jaxrl_lm.training._tasks import task_tokenizer

_TYPICAL_EPISODES = 512  # About so many are packed to try a shape of the microbatches.


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    config: ConfigDict  # With `max_length`, `max_new_tokens`, `group_size` and `mesh` filled in.
    policy: Model  # With abstract parameters.
    streams: Streams
    roles: Mapping[str, Role]
    optimizers: Mapping[str, Optimizer]  # By trained role.
    rollouts: Rollouts
    data: Dataset
    steps: int
    fit: Fit
    buckets: Buckets

    @property
    def method(self) -> Method:
        """That of the default stream."""
        return self.streams.default

    @property
    def has_program(self) -> bool:
        """Whether `rollout.fn` makes the episodes, so that their shapes and arrays are not known in advance."""
        return self.config.rollout.fn is not None

    @property
    def exported(self) -> list[str]:
        """The roles that a run saves as models."""
        return list(dict.fromkeys([POLICY, *self.streams.trained]))


def make_plan(config: ConfigDict, date: datetime.date, stored: Mapping[str, Any] | None = None) -> Plan:
    """Checks come cheapest first. `date` is a chat template's today, and `stored` the record of a run to resume."""
    streams = settle_streams(config)
    fit = choose_fit(config, streams, jax.devices(), device_memory(), stored=stored)
    tables = read_tables(config)
    policy = describe_policy(config, fit.mesh)
    policy.tokenizer.date = date
    tokenizer = policy.tokenizer.with_template_defaults(template_variables(config.data))
    policy = dataclasses.replace(policy, tokenizer=tokenizer)
    settle_data_chat(config, tables, policy.tokenizer)
    if config.source != "data" and {"reward", "ref_rewards", "segment_value"} & streams.from_source:
        use_default_reward(config, tables[0])
    tokenize = task_tokenizer(config, policy, streams.default, tables)
    data = build_dataset(config, tables, policy.tokenizer, streams, tokenize)
    return complete_plan(config, policy, streams, data, fit)


def settle_streams(config: ConfigDict) -> Streams:
    """The methods as this run's source and updates need them."""
    settle_reward(config)
    streams = build_streams(config).map(lambda method: _settle_method(config, method))
    known = ["data", *(role for role in streams.default.roles if role != OLD)]
    if config.source not in known:
        raise UserError(
            f"source must be one of {', '.join(known)}, not {config.source}.{did_you_mean(config.source, known)}"
        )
    return streams


def _settle_method(config: ConfigDict, method: Method) -> Method:
    # `on_policy` estimates from samples of the policy, and would be wrong on anything else.
    if config.rollout.fn is not None:
        method = method.replacing_metric(metrics.on_policy, metrics.log_ratios)
    elif config.source != POLICY or "pick" in method.selection:
        method = method.without_metric(metrics.on_policy)
    trains_logp = "logp" in method.trained_readouts.get(method.role, ())
    if config.passes * config.minibatches > 1:
        return method.requiring(metrics.on_policy, "old_logp").requiring(metrics.log_ratios, "old_logp")
    return dataclasses.replace(method, old_is_current=trains_logp and "old_logp" in inputs_of(method.losses))


def complete_plan(config: ConfigDict, policy: Model, streams: Streams, data: Dataset, fit: Fit) -> Plan:
    steps = config.steps or (config.epochs or 1) * data.order.batches_per_epoch
    if (config.logging.profile_step or 0) > steps:
        raise UserError(f"logging.profile_step={config.logging.profile_step} would have no effect in {steps} steps.")
    for method in streams:
        check_signatures(method)
        if config.rollout.fn is not None:
            check_trains(method)
    roles = with_adapters(config.lora, build_roles(config, policy, streams, sampled_roles(config, streams.names)))
    check_frozen_heads(streams, roles)
    models = {name: role.model for name, role in roles.items()}
    sizes: dict[str, Any] = {
        "prompt_ids": data.prompt_ids,
        "reward_terms": max(len(sections(config.reward)), 1),
        "widths": {name: model.decoder.config.width for name, model in models.items()},
    }
    streams = streams.map(lambda method: dataclasses.replace(method, **sizes))
    rollouts = Rollouts(config, models, streams.methods, data, steps, fit.engine_memory)
    if config.rollout.fn is None:
        blank = rollouts.pad([], "", rollouts.programs.shape).arrays
        columns, vocab_size = [f"data_{name}" for name in data.numeric], policy.decoder.config.vocab_size
        streams = streams.map(lambda method: check_batch(method, blank, vocab_size, config, columns))
    optimizers = _build_optimizers(config, streams, roles, steps)
    buckets = _choose_buckets(config, policy, rollouts, data, fit.tokens)
    return Plan(config, models[POLICY], streams, roles, optimizers, rollouts, data, steps, fit, buckets)


def _build_optimizers(
    config: ConfigDict, streams: Streams, roles: Mapping[str, Role], steps: int
) -> dict[str, Optimizer]:
    updates = steps * config.passes * config.minibatches
    sections = {
        x: f"roles.{x}.optimizer" if "optimizer" in config.roles.get(x, ()) else "optimizer" for x in streams.trained
    }
    for role in sections:
        own = config.roles.get(role, {}).get("optimizer", {})
        for key in ("schedule", "warmup_fraction"):
            if own.get(key) is not None and callable(role_settings(config, role).learning_rate):
                raise UserError(f"{sections[role]}.{key} would have no effect: the learning rate is a schedule.")
    built = {
        x: build_optimizer(role_settings(config, x), updates, trainable_params(roles[x].model.params), sections[x])
        for x in sections
    }
    if config.critic_warmup:
        # A stream's role waits for the critic that the stream trains beside it.
        actors = {POLICY, *(x.role for x in streams if x.roles_with_trained_heads - {x.role})} & built.keys()
        if not actors or actors == built.keys():
            raise UserError("critic_warmup needs a method that trains the policy and another role. Set it to 0.")
        if config.critic_warmup >= steps:
            raise UserError(
                f"critic_warmup={config.critic_warmup} covers all {steps} steps of this run, so the policy would never "
                "be trained. Lower critic_warmup, or raise steps or epochs."
            )
        first = config.critic_warmup * config.passes * config.minibatches
        built |= {role: dataclasses.replace(built[role], first_update=first) for role in actors}
    return built


def _choose_buckets(
    config: ConfigDict, policy: Model, rollouts: Rollouts, data: Dataset, tokens: int | None
) -> Buckets:
    """`tokens` bounds those of a microbatch on a device."""
    # Where episodes are sampled, the row with the longest prompt stands for all.
    examples = data.examples if config.source == "data" else [max(data.examples, key=lambda x: len(x.group.prompt))]
    longest = longest_path(map(rollouts.largest, examples))
    if config.eval.samples and config.rollout.fn is None:
        longest = max(longest, rollouts.programs.max_length)
    rows, length = config.microbatch.rows, config.microbatch.length
    if length and length < longest:
        raise UserError(
            f"microbatch.length={length} cannot hold the longest episode, {longest} tokens with its prompt. "
            "Raise it, or lower max_length."
        )
    if config.rollout.fn is not None:  # A program's longer episodes get longer rows as they come.
        longest = max(longest, config.max_length)
    size, group_size = config.batch_size // config.minibatches, rollouts.programs.shape[1]

    def typical() -> Iterator[list[TrajectoryGroup]]:
        count, batches = max(_TYPICAL_EPISODES // group_size, 2), data.typical(size)
        for batch in batches[:: max(len(batches) * size // count, 1)]:
            yield [rollouts.largest(example) for example in batch[:count]]

    bounds = {"longest": longest, "episodes": size * group_size, "max_length": config.max_length}
    return choose_buckets(typical, policy.mesh, **bounds, tokens=tokens, rows=rows, length=length)
