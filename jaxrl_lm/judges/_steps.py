"""A token classifier as a process reward model."""

import os
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.data import cut_prompt, encode_steps
from jaxrl_lm.hosts import map_shared
from jaxrl_lm.judges._labels import choose_label
from jaxrl_lm.judges._reading import Groups, Outputs, Path, group_numbers
from jaxrl_lm.judges._texts import assistant_texts
from jaxrl_lm.models import Text, TooLongError, encode_within

LOWEST_PROBABILITY = "lowest_probability"


class ProcessRewardModel:
    """A function for `reward.spans`: an empty span at the end of each step. Of two labels, the second is scored.

    With the output `lowest_probability`, each step gets the change in the lowest probability so far. The rewards then
    add up to the probability of the worst step, which further steps cannot raise.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        label: str | None = None,
        *,
        output: str = "probability",
        step_separator: str | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self._outputs = Outputs(path, mesh)
        self._tokenizer, scoring = self._outputs.model.tokenizer, self._outputs.scoring
        label = scoring.labels[1] if label is None and len(scoring.labels) == 2 else label
        self._is_lowest = output == LOWEST_PROBABILITY
        per_step = "probability" if self._is_lowest else output
        self._label = choose_label(path, scoring.labels, scoring.exclusive, label, per_step)
        self._joiner = scoring.step_separator or step_separator or "\n"  # What the model was trained to read.
        self._separator = step_separator or self._joiner

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], groups: Groups = None
    ) -> list[list[tuple[int, int, float]] | None]:
        """The spans of each completion. They do not depend on the other `groups`.

        A completion without text, or one that alone is longer than the model's context, has no score.
        """
        steps = [split_steps(assistant_texts(x), self._separator) for x in completions]
        found = map_shared(lambda i: self._path(prompts[i], list(steps[i].values())), range(len(steps)))
        paths = {i: x for i, x in enumerate(found) if x}
        numbers = group_numbers(prompts, groups)
        logits = self._outputs(list(paths.values()), [numbers[i] for i in paths])
        scores = dict(zip(paths, map(self._label, logits), strict=True))
        if self._is_lowest:
            scores = {i: np.diff(np.minimum.accumulate(x), prepend=0) for i, x in scores.items()}
        return [
            [(end, end, float(x)) for end, x in zip(own, scores[i], strict=True)] if i in scores else None
            for i, own in enumerate(steps)
        ]

    def _path(self, prompt: Text, steps: Sequence[str]) -> Path | None:
        if not steps:
            return None
        tokenizer = self._tokenizer
        ids, turns = encode_steps(tokenizer, prompt, steps, self._joiner)
        room = self._outputs.model.decoder.config.context_length - len(ids)
        if room < 1:
            return None
        if isinstance(prompt, str):
            start = cut_prompt(tokenizer.encode_prompt(prompt), room, tokenizer.bos_id)
        else:
            try:
                start = encode_within(prompt, tokenizer.encode_prompt, room)
            except TooLongError:
                return None
        return [*start, *ids], list({turn: len(start) + i for i, turn in enumerate(turns) if turn >= 0}.values())


def split_steps(texts: Sequence[str], separator: str) -> dict[int, str]:
    """The steps that are not blank, by where they end, with their separators, in the texts laid end to end."""
    steps: dict[int, str] = {}
    offset = 0
    for text in texts:
        end = offset
        for step in text.split(separator):
            end = min(end + len(step) + len(separator), offset + len(text))
            steps |= {end: step} if step.strip() else {}
        offset += len(text)
    return steps
