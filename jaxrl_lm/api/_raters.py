"""Turns the `search`, `guide`, `critic` and `reward` of `generate` into what a search needs."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_lm.api._loading import as_model
from jaxrl_lm.config import function_name, load_function
from jaxrl_lm.data import DataRow, Table
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.judges import RewardFunction
from jaxrl_lm.models import Tokenizer
from jaxrl_lm.runtime import Model, check_same_tokens
from jaxrl_lm.search import ILQL, RMOD, Beam, BestOfN, DeAL, Grounded, Mixture, Search


def as_list(x: Any) -> list[Any]:
    return [] if x is None else list(x) if isinstance(x, list | tuple) else [x]


def check_plan(
    search: Any, guide: Any, critics: Sequence[Any], rewards: Sequence[Any], *, truncates: bool, greedy: bool
) -> None:
    """Refuses what cannot work, and what would be ignored."""
    if not isinstance(search, Search | None):
        raise UserError(f"search must be one from jaxrl_lm.search, such as Beam(width=4), not {search!r}.")
    if guide is not None and (isinstance(guide, type) or not callable(guide)):
        raise UserError(f"guide must be a function or one from jaxrl_lm.search, such as VAS(eta=3), not {guide!r}.")
    if truncates and (isinstance(search, Beam) or isinstance(guide, DeAL)):
        raise UserError("Beam search and DeAL draw nothing, so top_k and top_p would have no effect. Remove them.")
    if greedy and (isinstance(guide, RMOD) or not isinstance(search, Beam | None)):
        raise UserError("This search or guide compares samples, and at temperature=0 all are the same. Raise it.")
    if isinstance(guide, DeAL | RMOD) and isinstance(search, Beam):
        raise UserError("DeAL and RMOD allow one token at a time, so beam search would have no effect. Remove it.")
    if isinstance(search, BestOfN) and isinstance(guide, Grounded | None) and critics and rewards:
        raise UserError("The reward rates finished responses, so the critic would have no effect. Remove one of them.")
    if isinstance(search, Beam | None):
        unused = (
            [*critics, *rewards]
            if isinstance(guide, Grounded | None)
            else rewards
            if isinstance(guide, ILQL | Mixture)
            else []
        )
        if unused:
            raise UserError(
                "A critic or reward is given, but would have no effect. Choose a search or guide that takes it."
            )
    if critics and rewards and len(critics) != len(rewards):
        raise UserError("Each reward takes over from a critic once a response is finished, so give as many of both.")


def load_critics(critics: Sequence[Any], policy: Model, max_length: int) -> list[Any]:
    """Models on the policy's mesh, and functions."""
    loaded: list[Any] = []
    for critic in critics:
        if callable(critic) or (isinstance(critic, str) and ".py:" in critic):
            loaded.append(load_function(critic, "critic"))
            continue
        if not isinstance(critic, str | os.PathLike | Model):
            raise UserError(f"critic must be a model or a function, not {critic!r}.")
        loaded.append(model := as_model(critic, like=policy))
        check_same_tokens(policy, model, max_length, "The critic")
        if model.params.get("heads", {}).keys() - model.head_info.keys():
            say(f"The critic {model.folder} does not say how its heads were trained, so their fit cannot be checked.")
        if model.mesh != policy.mesh:
            raise UserError("The critic is on another mesh than the model. Load both with the same one.")
    return loaded


def load_rewards(rewards: Sequence[Any], table: Table) -> list[RewardFunction]:
    return [RewardFunction(load_function(x, "reward"), function_name(x), table.columns, table.name) for x in rewards]


def score_tokens(
    judges: Sequence[RewardFunction],
    tokenizer: Tokenizer,
    stop_ids: Sequence[int],
    rows: Sequence[DataRow],
    places: Sequence[int],
    tokens: Sequence[Sequence[int]],
) -> np.ndarray:
    """`[responses, judges]` for responses to the rows at `places`."""
    inputs = [rows[b] for b in places], [tokenizer.decode(x, stop_ids) for x in tokens], [list(x) for x in tokens]
    cut_off = [len(x) == 0 or x[-1] not in stop_ids for x in tokens]
    scores = np.stack([judge.score(*inputs, cut_off=cut_off) for judge in judges], -1)
    if np.isnan(scores).any():
        raise UserError("A reward function gave None or NaN, but a search must rank every response. Give a low number.")
    return scores
