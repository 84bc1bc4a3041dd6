"""Samples responses to prompts."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_lm.api._arguments import advising_on_memory, on_all_hosts
from jaxrl_lm.api._decoding import DecodingOptions, read_prompts
from jaxrl_lm.api._loading import ModelLike, as_model
from jaxrl_lm.api._raters import as_list, load_rewards, score_tokens
from jaxrl_lm.data import Example, Table, resolve_chat
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Text
from jaxrl_lm.runtime import Model, TrajectoryGroup, check_stop_ids
from jaxrl_lm.search import Search


@on_all_hosts
@advising_on_memory
def generate(
    prompts: Sequence[Text | Mapping[str, Any] | Sequence[int]] | np.ndarray | jax.Array | os.PathLike[str],
    model: ModelLike,
    *,
    samples: int = 1,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_ids: Sequence[int] | None = None,
    stop: Sequence[str] = (),
    allowed: Sequence[int] | None = None,
    chat: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    key: jax.Array | None = None,
    batch_size: int | None = None,
    search: Search | None = None,
    guide: Callable[..., Any] | None = None,
    critic: Any = None,
    reward: Any = None,
    columns: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """Samples from a model, or searches. Of the model's own generation settings, only the stop tokens are used.

    Args:
      prompts: a list of texts, of conversations, of rows or of token ids without padding; or a `Path` to a data file.
      model: a folder or hub name, which runs in float32 on a CPU and else in bfloat16, or a loaded model.
      samples: how many responses each prompt gets; from a search, the best.
      max_new_tokens: where a response is cut off.
      temperature: divides the logits; 0 is greedy.
      top_k: keep only this many of the likeliest tokens.
      top_p: then keep only the likeliest tokens that make up this share of the probability.
      stop_ids: the tokens that end a response; by default the model's EOS tokens.
      stop: strings. A response ends with the token that completes one of them.
      allowed: the token ids to choose among.
      chat: put text prompts through the chat template, as a user's message. By default questions go through it, if
        the model has one.
      chat_template_kwargs: variables of the chat template, such as `enable_thinking`. A row's own come first.
      seed: with the prompt's place in the list, it decides the samples.
      key: a JAX random key, in place of `seed`.
      batch_size: how many prompts are decoded at once. Without a search, a CPU decodes that many responses at once.
        By default it is 16. Without a search or a guide, a CPU then takes at least four prompts' responses, up to 32,
        and an accelerator as many as its memory holds.
      search: one from `jaxrl_lm.search`, such as `Beam(width=4)`.
      guide: changes the logits of each token: one from `jaxrl_lm.search`, or a function `(logp, prefixes)`.
      critic: rates prefixes for these: a model, a JAX function of `search.Prefixes`, or a list of them.
      reward: rates text for them: a reward function, or a list. Beside a critic, it rates only finished responses.
      columns: maps our names of columns to the data's, as in `{"prompt": "query"}`.

    Returns:
      For each prompt, `prompt`, `prompt_ids` and, per sample, `responses`, `token_ids`, `logp` (under the distribution
      sampled from) and `terminated`, which is false for one that was cut off. A search adds its `scores`.
    """
    decoding = DecodingOptions(
        samples,
        max_new_tokens,
        temperature,
        top_k,
        top_p,
        stop_ids,
        seed,
        batch_size,
        search,
        guide,
        critic,
        stop=stop,
        allowed=allowed,
        key=key,
    )
    decoding.check(as_list(reward))
    if isinstance(prompts, str):
        raise UserError("prompts must be a list, or a Path to a file. For one prompt, write [prompt].")
    ids = _token_ids(prompts)
    if ids and (chat or chat_template_kwargs or columns):
        raise UserError(
            "Token ids are used as they are, so chat, chat_template_kwargs and columns would have no effect."
        )
    table = read_prompts(["..."] * len(ids), None, False) if ids else read_prompts(prompts, columns, chat)
    judges = load_rewards(as_list(reward), table)
    model = as_model(model)
    if ids:
        examples = _examples_of_ids(ids, table, model, decoding.room(model))
    else:
        resolve_chat(chat, [table], model.tokenizer.has_template)
        count, tokenizer = len(table.rows), model.tokenizer.with_template_defaults(chat_template_kwargs)
        examples = decoding.encode(table, dataclasses.replace(model, tokenizer=tokenizer))
        if len(examples) < count:  # The results would not line up with the prompts.
            raise UserError(
                f"A prompt is too long for the model. Shorten it, or lower max_new_tokens. {table.summary()}"
            )
    stop_ids = check_stop_ids(model, stop_ids)
    decode = functools.partial(model.tokenizer.decode, stop_ids=stop_ids)
    rate = functools.partial(score_tokens, judges, model.tokenizer, stop_ids) if judges else None
    results = []
    for batch in decoding.batches(model, examples, rate):
        for b, (example, found) in enumerate(zip(batch.examples, batch.samples, strict=True)):
            result = {
                "prompt": example.row.prompt,
                "responses": [decode(x.tokens.tolist()) for x in found],
                "prompt_ids": example.group.prompt,
                "token_ids": [x.tokens.tolist() for x in found],
                "logp": [x.logp.tolist() for x in found],
                "terminated": [x.stop_reason != "length" for x in found],
            }
            if search and batch.scores is not None:
                result["scores"] = batch.scores[b, : len(found)].tolist()
            results.append(result)
    return results


def _token_ids(prompts: Any) -> list[list[Any]] | None:
    """The prompts as lists, if they are token ids."""
    if not isinstance(prompts, Sequence | np.ndarray | jax.Array):
        return None
    lists = [x.tolist() if hasattr(x, "tolist") else x for x in prompts]
    if any(isinstance(x, int) for x in lists):
        raise UserError("prompts must be a list of prompts. For one prompt of token ids, write [ids].")
    are_ids = [isinstance(x, list | tuple) and len(x) > 0 and isinstance(x[0], numbers.Number) for x in lists]
    if not any(are_ids):
        return None
    if not all(are_ids):
        raise UserError("If one prompt is given as token ids, all must be, with at least one token each.")
    return [[x.item() if hasattr(x, "item") else x for x in ids] for ids in lists]


def _examples_of_ids(prompts: Sequence[list[Any]], table: Table, model: Model, room: int) -> list[Example]:
    """Each row gets the text of its ids as its prompt, for reward functions to read."""
    size, examples = model.decoder.config.vocab_size, []
    for row, ids in zip(table.rows, prompts, strict=True):
        if not all(type(i) is int and 0 <= i < size for i in ids):
            raise UserError(f"Token ids must be integers from 0 to {size - 1}.")
        if len(ids) > room:
            raise UserError(f"A prompt has {len(ids)} tokens, and max_new_tokens leaves {room}. Lower one of them.")
        text = "".join(model.tokenizer.pieces(ids))
        examples.append(Example(dataclasses.replace(row, prompt=text), TrajectoryGroup(ids), truncated=False))
    return examples
