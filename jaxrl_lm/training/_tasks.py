"""`model.task`: trains the model as a reward model, on the very tokens that it will be given to score."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm.data import (
    STEP_SEPARATOR,
    STEPS,
    DataRow,
    Table,
    Tokenize,
    check_last_turn,
    cut_episode,
    cut_prompt,
    has_literal_text,
    prompt_room,
    tokenizer_for,
)
from jaxrl_lm.errors import UserError
from jaxrl_lm.judges import encode_comparison, strip_trailing_padding, until_last_reply, with_scoring
from jaxrl_lm.models import (
    Scoring,
    Text,
    Tokenizer,
    common_prefix_length,
    to_conversation,
    without_early_turns,
)
from jaxrl_lm.runtime import Model, Trajectory, TrajectoryGroup
from jaxrl_lm.training._binding import HIDDEN, POLICY
from jaxrl_lm.training._method import Method


def with_task(model: Model, config: Mapping[str, Any]) -> Model:
    """An abstract model as the run with this config, or with this record of one, trains and saves it."""
    task = config["model"].get("task")
    padding: dict[str, Any] = {"pad_id": model.tokenizer.pad_id, "pad_token": model.tokenizer.pad_token}
    separator, own = config.get("step_separator") or STEP_SEPARATOR, model.decoder.config.scoring
    rubric = own.rubric if own and config["model"].get("rubric") is None else config["model"].get("rubric")
    scoring = {
        Scoring.REWARD: Scoring(Scoring.REWARD, ("reward",), **padding),
        Scoring.PROCESS: Scoring(Scoring.PROCESS, ("wrong", "right"), True, step_separator=separator, **padding),
        Scoring.PREFERENCE: Scoring(Scoring.PREFERENCE, rubric=rubric),
    }.get(task)
    if model.decoder.config.classifier and task not in (Scoring.REWARD, Scoring.PROCESS):
        raise UserError(
            f"model.path={config['model']['path']} is a classifier, which predicts no tokens. Give it as reward.model, "
            "or train it further with the recipe reward_model."
        )
    return model if scoring == own else with_scoring(model, scoring)


def task_tokenizer(config: ConfigDict, policy: Model, method: Method, tables: Sequence[Table]) -> Tokenize | None:
    """How rows become tokens, if not in the usual way. Refuses what does not suit the task."""
    task = config.model.task
    if config.model.rubric is not None and task != Scoring.PREFERENCE:
        raise UserError("model.rubric is set, but would have no effect: model.task is not preference. Remove it.")
    if task is None:
        return None
    needed = {"source": "data", "eval.samples": 0, "auxiliary": None} | (
        {"group_size": 2} if task == Scoring.PREFERENCE else {}
    )
    for key, value in needed.items():
        if config[key] != value:
            raise UserError(f"model.task={task} needs {key}={value}. Set that, or set model.task to None.")
    readouts = {role: set(names) - {HIDDEN} for role, names in method.readouts.items()}
    if task != Scoring.PREFERENCE and readouts != {POLICY: {"value_after"}}:
        raise UserError(
            f"With model.task={task} the model is a classifier, so the loss and the metrics must take value_after, and "
            "no other readout but hidden."
        )
    if task == Scoring.PROCESS:
        for table in tables:
            if table.layout != STEPS:
                raise UserError(
                    f"{table.name} holds {table.layout}, but a process model needs a label for each step. Give each "
                    "row a prompt, the list completions and the list labels."
                )
        return None
    is_literal = any(has_literal_text(table) for table in tables)
    whole = functools.partial(_whole_texts, policy, config.max_length, config.group_size, is_literal)
    return functools.partial(_both_orders, policy, config.max_length) if task == Scoring.PREFERENCE else whole


def _whole_texts(
    model: Model, limit: int, size: int | None, is_literal: bool, row: DataRow
) -> tuple[TrajectoryGroup, bool]:
    """Each prompt and response in one piece, up to the token at which transformers reads the score."""
    prompt, responses = row.prompt, row.responses[:size]
    tokenizer = model.tokenizer if isinstance(prompt, str) else tokenizer_for(model.tokenizer, row.columns)

    def encode_with(prompt: Text) -> list[list[int]]:
        texts = [_whole_text(tokenizer, prompt, response, is_literal) for response in responses]
        if min(map(len, texts)) < 2:  # A single token cannot be an action, as it follows no state.
            return [tokenizer.encode_prompt("") + ids for ids in texts]
        return texts

    texts = encode_with(prompt)
    is_cut = max(map(len, texts)) > limit
    if is_cut and not isinstance(prompt, str):

        def lengths(prompt: Text, texts: list[list[int]]) -> tuple[int, int]:
            """Of the prompt, and of the longest response after it."""
            length = len(tokenizer.encode_prompt(prompt))
            return length, max(map(len, texts)) - length

        room = prompt_room(limit, lengths(prompt, texts)[1])
        prompt = without_early_turns(prompt, lambda shorter: len(tokenizer.encode_prompt(shorter)) <= room)
        texts = encode_with(prompt)
        check_last_turn(*lengths(prompt, texts), limit)
    if not (shared := min(common_prefix_length(*texts), min(map(len, texts)) - 1)):
        rooted = [Trajectory(x[1:limit], [0] * len(x[1:limit]), len(x) <= limit, [(0, x[:1])]) for x in texts]
        return TrajectoryGroup(texts[0][:1], rooted), is_cut
    if isinstance(prompt, str):
        kept = cut_prompt(texts[0][:shared], prompt_room(limit, max(map(len, texts)) - shared), tokenizer.bos_id)
    else:
        shared = min(shared, limit - 1)
        kept = texts[0][:shared]
    episodes = [cut_episode(Trajectory(x[shared:], [0] * len(x[shared:])), limit - len(kept)) for x in texts]
    return TrajectoryGroup(kept, episodes), is_cut


def _whole_text(tokenizer: Tokenizer, prompt: Text, response: Text, is_literal: bool) -> list[int]:
    if isinstance(prompt, str) and isinstance(response, str):
        joined = prompt + response
        ids = tokenizer.encode_text(tokenizer.escape(joined) if is_literal else joined, add_eos=True)
    else:
        ids = tokenizer.encode_conversation(to_conversation(prompt, until_last_reply(response)))
    return strip_trailing_padding(ids, tokenizer.pad_id)


def _both_orders(model: Model, limit: int, row: DataRow) -> tuple[TrajectoryGroup, bool]:
    """Two episodes of two actions: the letter of one response where the chosen comes first, and where it comes last."""
    scoring, (chosen, rejected) = model.decoder.config.scoring, map(until_last_reply, row.responses[:2])
    assert scoring is not None
    (asked, swapped), letters, is_cut = encode_comparison(
        model.tokenizer, scoring.rubric, row.prompt, chosen, rejected, limit
    )
    orders = (letters, letters[::-1]) if asked != swapped else (letters, letters)  # Equal episodes are dropped.
    return TrajectoryGroup(asked, [Trajectory(x, [0, 1], rewrites=[(1, swapped)]) for x in orders]), is_cut
