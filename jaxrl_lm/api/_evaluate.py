"""Measures a model on prompts or in an environment."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_lm.api._arguments import advising_on_memory, check, on_all_hosts
from jaxrl_lm.api._decoding import DecodingOptions, Rate
from jaxrl_lm.api._evaluation_inputs import (
    Section,
    bounded_rewards,
    choose_decoding,
    choose_ks,
    judging_config,
    read_rows,
    with_room_to_answer,
    writable,
)
from jaxrl_lm.api._loading import ModelLike, as_model
from jaxrl_lm.api._past_run import PastRun
from jaxrl_lm.api._raters import as_list, load_rewards, score_tokens
from jaxrl_lm.api._summary import mark_correct, summarize
from jaxrl_lm.api._trials import Runner, rate_by
from jaxrl_lm.config import COUNT, Kind, is_number, template_variables
from jaxrl_lm.data import Data, Table, resolve_chat
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.files import to_json, write_atomically
from jaxrl_lm.hosts import on_leader
from jaxrl_lm.judges import Grader
from jaxrl_lm.runtime import check_same_tokens, check_stop_ids
from jaxrl_lm.search import RMOD, Beam, DeAL
from jaxrl_lm.training import build_graders, configured_game, use_default_reward

_NUMBER = Kind("a number", is_number)
_CONFIDENCE = Kind("above 0 and below 1", lambda x: is_number(x) and 0 < x < 1)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    metrics: dict[str, dict[str, Any]]  # By name: `mean`, `low`, `high`, and how many `prompts` it counts.
    samples: list[dict[str, Any]] = dataclasses.field(repr=False)


@on_all_hosts
@advising_on_memory
def evaluate(
    data: Data | None = None,
    model: ModelLike | None = None,
    reference: ModelLike | None = None,
    *,
    run: str | os.PathLike[str] | None = None,
    step: int | None = None,
    reward: Section = None,
    env: Section = None,
    history: int | None = None,
    columns: Mapping[str, str] | None = None,
    chat: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    limit: int | None = None,
    k: int | Sequence[int] | None = None,
    threshold: float | None = None,
    confidence: float = 0.95,
    search_reward: Any = None,
    out: str | os.PathLike[str] | None = None,
    **decoding: Any,
) -> Evaluation:
    """Samples from a model, and gives means over prompts with confidence intervals. docs/evaluation.md lists them.

    Args:
      data: a data set by its name, or a list of prompts or rows.
      model: a folder or hub name, which runs in float32 on a CPU and else in bfloat16, or a loaded model.
      reference: the model to measure the KL from.
      run: a work directory. It gives the defaults: its policy, held-out rows, starting model, reward or environment,
        temperature and lengths. This imports the functions that the run names.
      step: which of the run's checkpoints; by default the last.
      reward: a reward function or its name, or the config's keys under `reward`, as in `{"model": ..., "label": ...}`.
      env: likewise an environment. Without data it has `limit` problems, by default 64.
      history: in an environment, how many of the latest turns the model sees.
      columns: maps our names of columns to the data's.
      chat: put a text prompt through the chat template, as a user's message. By default questions are, if the
        model has a template.
      chat_template_kwargs: variables of the chat template, such as `enable_thinking`. A row's own come first.
      limit: use only the first so many rows.
      k: for pass@k, pass^k and maj@k; by default the powers of two below `samples`, and `samples`.
      threshold: a sample is correct if its reward is above this. Rewards of 0 and 1 need none.
      confidence: that of the intervals.
      search_reward: what `generate` calls `reward`. A search that has neither this nor a critic uses `reward`.
      out: where to write the samples as JSON Lines.
      **decoding: as in `generate`: `samples`, `max_new_tokens`, `temperature`, `top_k`, `top_p`, `stop_ids`, `seed`,
        `batch_size`, `search`, `guide` and `critic`; and `max_length`, the limit on a prompt with its response.
        `max_new_tokens` is by default 1,024, and at most half of `max_length` or of the model's context.
    """
    check(COUNT, limit=limit, step=step)
    check(_NUMBER, threshold=threshold)
    check(_CONFIDENCE, confidence=confidence)
    if run is None and (model is None or step is not None):
        raise UserError("Give a model or a run." if step is None else "step chooses a checkpoint, so it needs a run.")
    if model is not None and step is not None:
        raise UserError("Both model and step say which model to measure. Remove one of them.")
    past = None if run is None else PastRun(run)
    if past and past.config.rollout.fn:
        say(
            f"This measures plain answers to the prompts, without the run's program {past.config.rollout.fn}. "
            "The run's evaluations.jsonl has that program's held-out metrics, and jaxrl_lm.run runs it on other data."
        )
    config = judging_config(past, reward=reward, env=env, history=history)
    how = choose_decoding(past, decoding, config)
    ks = choose_ks(k, how.samples)
    if past and chat is None and not config.env.fn:
        chat = past.config.data.chat
    table = read_rows(data, past, columns, chat, config, limit)
    use_default_reward(config, table)
    path = writable(out, table)

    policy = past.model(step) if past and model is None else as_model(model, max_length=how.max_length)  # type: ignore[arg-type]
    variables = (template_variables(past.config.data) if past else {}) | dict(chat_template_kwargs or {})
    policy = dataclasses.replace(policy, tokenizer=policy.tokenizer.with_template_defaults(variables))
    if not config.env.fn:
        resolve_chat(chat, [table], policy.tokenizer.has_template)
    how = with_room_to_answer(how, past, decoding, policy, config)
    [grader] = build_graders(config.reward, policy, check_stop_ids(policy, how.stop_ids), [table])
    if grader.pairwise:
        raise UserError("A pairwise judge's win rates within a group always average 1/2. Give a reward that scores.")
    if not (grader.gives_rewards or config.env.fn) and (k is not None or threshold is not None):
        raise UserError("k and threshold are about success, so they need a reward.")
    reference = past.reference() if past and reference is None else reference
    if reference is not None:
        reference = as_model(reference, like=policy)
        check_same_tokens(policy, reference, how.max_length or how.max_new_tokens, "The reference")

    runner = Runner(policy, how, grader, reference)
    if config.env.fn:
        if how.search or as_list(search_reward):
            raise UserError(
                "An environment cannot be searched, as its steps cannot be undone. Use a guide and a critic."
            )
        how.check([])
        groups = runner.explore(table, configured_game(config))
    else:
        groups = runner.respond(table, _search_reward(how, grader, table, as_list(search_reward)))
    samples = [sample for group in groups for sample in group]
    of_models = bounded_rewards(config)
    mark_correct(samples, threshold, is_model=bool(of_models))
    if path:
        on_leader(lambda: write_atomically(path, "".join(to_json(x) + "\n" for x in samples)))
    return Evaluation(summarize(groups, ks, confidence, of_models), samples)


def _search_reward(how: DecodingOptions, grader: Grader, table: Table, rewards: Sequence[Any]) -> Rate | None:
    """What a search or a guide ranks responses by, if not by a critic alone."""
    ranks = not isinstance(how.search, Beam | None) or isinstance(how.guide, DeAL | RMOD)
    if ranks and grader.gives_rewards and not rewards and not as_list(how.critic):
        how.check([grader])
        say("The search ranks by the very reward that is measured. To rank by another, give a critic or search_reward.")
        return functools.partial(rate_by, grader)
    how.check(rewards)
    if not rewards:
        return None
    return functools.partial(score_tokens, load_rewards(rewards, table), grader.tokenizer, grader.stop_ids)
