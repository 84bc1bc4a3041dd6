"""The follow-up likelihood reward (Zhang et al., 2024, arXiv:2409.13948)."""

import functools
import math
import os
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import map_shared
from jaxrl_lm.judges._reading import Groups, group_numbers, load_frozen, read
from jaxrl_lm.models import Text, before_follow_up, encode_within, follow_up_ids, to_conversation

# What a pleased and a displeased user might say next. These lists are not the paper's.
CATEGORIES = (
    (  # Understanding.
        ("That makes sense, thank you.", "Yes, that is what I meant.", "Now I understand."),
        ("That makes no sense to me.", "No, that is not what I meant.", "Now I am confused."),
    ),
    (  # Engagingness.
        ("That is really interesting!", "Great, please tell me more.", "I enjoyed reading that."),
        ("That is really boring.", "Never mind, forget about it.", "I disliked reading that."),
    ),
    (  # Following instructions.
        ("That is just what I asked for.", "You answered my question.", "Perfect, that is correct."),
        ("That is not what I asked for.", "You ignored my question.", "Sorry, that is incorrect."),
    ),
)


class FollowUpReward:
    """The mean log-probability of positive follow-ups less that of negative ones, averaged over categories."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        follow_ups: Sequence[Sequence[Sequence[str]]] | bool = True,
        *,
        mesh: Mesh | None = None,
    ) -> None:
        self._model = load_frozen(path, mesh)
        self._tokenizer = tokenizer = self._model.tokenizer
        if not tokenizer.has_template:
            raise UserError(f"{path} has no chat template, so it cannot predict a user's follow-up. Use a chat model.")
        categories = CATEGORIES if isinstance(follow_ups, bool) else follow_ups
        self._weights: dict[tuple[int, ...], float] = {}
        for category in categories:
            for sign, texts in zip((1, -1), category, strict=True):
                for ids in (tuple(follow_up_ids(tokenizer, text)) for text in texts):
                    self._weights[ids] = self._weights.get(ids, 0) + sign / len(texts) / len(categories)
        self._room = self._model.decoder.config.context_length - max(map(len, self._weights))
        if self._room < 2:
            raise UserError(f"A follow-up fills the whole context of {path}. Shorten it.")

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], groups: Groups = None) -> list[float]:
        """One score for each completion. It does not depend on the other `groups`."""
        tokenizer, paths = self._tokenizer, []

        def encode(texts: tuple[Text, Text]) -> list[int]:
            return encode_within(to_conversation(*texts), functools.partial(before_follow_up, tokenizer), self._room)

        for context in map_shared(encode, list(zip(prompts, completions, strict=True))):
            paths += [([*context, *ids], range(len(context), len(context) + len(ids))) for ids in self._weights]
        numbers = np.repeat(group_numbers(prompts, groups), len(self._weights)).tolist()
        logp = np.reshape([x.sum() for x in read(self._model, paths, numbers, "logp")], (-1, len(self._weights)))
        # The last bits of a matrix product would depend on the number of completions.
        return [math.fsum(terms) for terms in logp * np.array(list(self._weights.values()))]
