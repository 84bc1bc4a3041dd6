"""Per-token log-probabilities and credit of given responses."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from jaxrl_lm.api._arguments import advising_on_memory, check, on_all_hosts
from jaxrl_lm.api._loading import ModelLike, as_model
from jaxrl_lm.config import LENGTH, POSITIVE
from jaxrl_lm.data import Data, Example, encode, read_table, resolve_chat
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.files import as_path, write_atomically
from jaxrl_lm.hosts import on_leader
from jaxrl_lm.reports import score_page
from jaxrl_lm.runtime import Model, check_context, check_same_tokens, read_groups

_ROWS_PER_DEVICE = 32  # Between two updates of the progress bar.


@on_all_hosts
@advising_on_memory
def score(
    data: Data,
    model: ModelLike,
    reference: ModelLike | None = None,
    *,
    beta: float = 0.1,
    max_length: int | None = None,
    html: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    chat: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Scores every response of every row.

    Args:
      data: a JSON Lines file, or a list of dictionaries.
      model: a folder or hub name, which runs in float32 on a CPU and else in bfloat16, or a loaded model.
      reference: the model to give credit against.
      beta: scales the credit.
      max_length: longer rows are truncated as in training. By default it is the context of the model, or of the
        reference if that is shorter.
      html: where to write a page with the coloured responses.
      columns: maps our names of columns to the data's.
      chat: put text prompts through the chat template, as a user's message. By default questions go through it, if
        the model has one.
      chat_template_kwargs: variables of the chat template, such as `enable_thinking`. A row's own come first.

    Returns:
      For each response its `row`, its index `response`, `prompt`, `prompt_ids`, `truncated`, and per action
      `token_ids`, `tokens` and `logp`. With a reference there are also `ref_logp` and `credit`.
    """
    check(POSITIVE, beta=beta)
    check(LENGTH, max_length=max_length)
    table = read_table(data, columns=columns, chat=chat)
    page = None if html is None else as_path(html)
    if page and (page.is_dir() or os.path.realpath(page) == os.path.realpath(os.path.expanduser(table.name))):
        raise UserError(f"The page cannot be written to {html}, which is a folder or the data. Name a new file.")
    if not table.rows[0].responses:
        raise UserError(f"{table.name} holds prompts only, so there is nothing to score. Add a completion to each row.")
    models = {"logp": (policy := as_model(model, max_length=max_length))}
    if reference is not None:
        models["ref_logp"] = as_model(reference, like=policy)
    shortest_context = min(x.decoder.config.context_length for x in models.values())
    max_length = check_context(policy, max_length, default=shortest_context)
    if reference is not None:
        check_same_tokens(policy, models["ref_logp"], max_length, "The reference")
    resolve_chat(chat, [table], policy.tokenizer.has_template)
    examples = encode(table, policy.tokenizer.with_template_defaults(chat_template_kwargs), max_length)
    say(table.summary())

    scores: list[dict[str, Any]] = []
    size = _ROWS_PER_DEVICE * policy.mesh.size
    for first in tqdm(range(0, len(examples), size), unit="batch", delay=5, leave=False):
        scores += _score(examples[first : first + size], models, beta)
    if page:
        on_leader(lambda: write_atomically(page, score_page(scores, None if reference is None else beta)))
    return scores


def _score(examples: Sequence[Example], models: dict[str, Model], beta: float) -> Iterator[dict[str, Any]]:
    groups = [example.group for example in examples]
    readings = {name: read_groups(model, [groups], ["logp"])[0] for name, model in models.items()}
    for b, example in enumerate(examples):
        for g, episode in enumerate(example.group.trajectories):
            arrays = {name: reading[b][g]["logp"] for name, reading in readings.items()}
            if "ref_logp" in arrays:
                arrays["credit"] = beta * (arrays["logp"] - arrays["ref_logp"])
            ids = episode.actions
            yield {
                "row": example.row.number,
                "response": g,
                "prompt": example.row.prompt,
                "prompt_ids": list(example.group.prompt),
                "token_ids": ids,
                "tokens": models["logp"].tokenizer.pieces(ids),
                **{name: x.tolist() for name, x in arrays.items()},
                "truncated": example.truncated,
            }
