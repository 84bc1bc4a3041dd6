"""Runs a rollout program without training."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxrl_lm.api._arguments import advising_on_memory, check, on_all_hosts
from jaxrl_lm.api._decoding import read_prompts
from jaxrl_lm.api._loading import ModelLike, as_model
from jaxrl_lm.config import (
    COUNT,
    FLAG,
    IDS,
    KEYS,
    LENGTH,
    NATURAL,
    NOT_NEGATIVE,
    POSITIVE,
    flatten,
    load_function,
    resolve,
)
from jaxrl_lm.data import Table, encode, resolve_chat
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.judges import Grader
from jaxrl_lm.models import Text
from jaxrl_lm.rollouts import RolloutInputs, RolloutSettings, Row, SampleDefaults, run_programs
from jaxrl_lm.runtime import Model, check_context, check_stop_ids
from jaxrl_lm.signatures import split_signature
from jaxrl_lm.training import POLICY, bind_program, build_graders, settle_reward

_LEAST_SEQUENCES = 16  # A program may ask for more samples than `group_size` says.


@dataclasses.dataclass(frozen=True)
class _Options:
    group_size: int = 1
    max_new_tokens: int = 64
    max_length: int | None = None
    temperature: float = 1.0
    stop_ids: Sequence[int] | None = None
    slots: int | None = None
    timeout: float | None = KEYS["rollout.timeout"].default
    max_calls: int = KEYS["rollout.max_calls"].default
    chat: bool | None = None
    columns: Mapping[str, str] | None = None
    state: dict[Any, Any] | None = None

    def __post_init__(self) -> None:
        check(COUNT, **{x: getattr(self, x) for x in ("group_size", "max_new_tokens", "slots", "max_calls")})
        check(LENGTH, max_length=self.max_length)
        check(NOT_NEGATIVE, temperature=self.temperature)
        check(POSITIVE, timeout=self.timeout)
        check(IDS, stop_ids=self.stop_ids)
        check(FLAG, chat=self.chat)


@on_all_hosts
@advising_on_memory
def run(
    program: str | Callable[..., Any],
    data: Sequence[Text | Mapping[str, Any]] | str | os.PathLike[str],
    model: ModelLike,
    *,
    roles: Mapping[str, ModelLike] | None = None,
    reward: Any = None,
    seed: int = 0,
    **hyperparameters: Any,
) -> Any:
    """Runs a rollout program without training.

    Args:
      program: an async function, or its `FILE.py:NAME` or `module:NAME`. It may return anything.
      data: a list of texts, of conversations or of rows; or a data file or hub name.
      model: the policy, as for `generate`.
      roles: other models by name, for `role=`.
      reward: what `lm.score` calls: a reward function or its name, or the keys under `reward` as a dictionary.
      seed: with a row's place in the data, it decides the samples.
      **hyperparameters: the program's. Unless it has one of the same name, these are the run's: `group_size` (1),
        `max_new_tokens` (64), `max_length`, `temperature`, `stop_ids`, `slots`, `timeout` and `max_calls`, as in a
        config; `chat` and `columns`, as in `generate`; and `state`, a dictionary that the program starts from and
        that is updated in place.

    Returns:
      What the program returned for each row or, if it takes `rows`, what it returned for them all.
    """
    check(NATURAL, seed=seed)
    _, own = split_signature(load_function(program, "program"), "program")
    names = {field.name for field in dataclasses.fields(_Options)} - own.keys()
    options = _Options(**{name: x for name, x in hyperparameters.items() if name in names})
    bound = bind_program(program, {name: x for name, x in hyperparameters.items() if name not in names})
    table = read_prompts(data, options.columns, options.chat)
    models = _load_roles(as_model(model, max_length=options.max_length), roles or {})
    policy = models[POLICY]
    resolve_chat(options.chat, [table], policy.tokenizer.has_template)
    max_length = check_context(policy, options.max_length, default=max(1024, 2 * options.max_new_tokens))
    rows, stop_ids = _encode_rows(table, policy, max_length, options), check_stop_ids(policy, options.stop_ids)
    settings = RolloutSettings(
        max_length=max_length,
        sequences=max(len(rows) * options.group_size, _LEAST_SEQUENCES),
        slots=options.slots,
        stop_ids=stop_ids,
        temperature=options.temperature or 1.0,
        seed=seed,
        timeout=options.timeout,
        max_calls=options.max_calls,
    )
    inputs = RolloutInputs(
        models=models,
        key=jax.random.key(seed),
        defaults=SampleDefaults(POLICY, options.group_size, options.temperature, options.max_new_tokens),
        grader=None if reward is None else _build_grader(reward, policy, stop_ids, table),
        state=options.state or {},
    )
    results, state, _ = run_programs(bound, rows, settings, inputs, check=lambda result: result)
    if options.state is not None:
        options.state.clear()
        options.state.update(state)
    return results if bound.is_by_row else results[0]


def _load_roles(policy: Model, roles: Mapping[str, ModelLike]) -> dict[str, Model]:
    if POLICY in roles:
        raise UserError("The role policy is the argument model. Give the others other names.")
    return {POLICY: policy} | {name: as_model(x, like=policy) for name, x in roles.items()}


def _encode_rows(table: Table, policy: Model, max_length: int, options: _Options) -> list[Row]:
    if options.max_new_tokens >= max_length:
        raise UserError(
            f"max_new_tokens={options.max_new_tokens} leaves no room for a prompt in max_length={max_length}."
        )
    examples = encode(table, policy.tokenizer, max_length - options.max_new_tokens, group_size=0)
    if len(examples) < len(table.rows):  # The results would not line up with the rows.
        raise UserError(f"A prompt is too long. Raise max_length, or lower max_new_tokens. {table.summary()}")
    if table.truncated or table.dropped:
        say(table.summary())
    return [Row(x.row.number, x.row.number - 1, x.row.prompt, x.row.columns, tuple(x.group.prompt)) for x in examples]


def _build_grader(reward: Any, policy: Model, stop_ids: tuple[int, ...], table: Table) -> Grader:
    keys = flatten(reward, "reward.") if isinstance(reward, Mapping) else {"reward.fn": reward}
    config = resolve({"model.path": str(policy.folder), "data.path": table.name}, keys)
    settle_reward(config)
    return build_graders(config.reward, policy, stop_ids, [table])[0]
