"""A language model as a pairwise judge."""

import os
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import map_shared
from jaxrl_lm.judges._reading import Groups, group_numbers, load_frozen, read
from jaxrl_lm.models import Text, encode_comparison


class PairwiseJudge:
    """Asks which response is better, and gives `p(A) / (p(A) + p(B))`. A preference model knows its own rubric."""

    def __init__(self, path: str | os.PathLike[str], rubric: str | None = None, *, mesh: Mesh | None = None) -> None:
        self._path, self._model = path, load_frozen(path, mesh)
        self._tokenizer, scoring = self._model.tokenizer, self._model.decoder.config.scoring
        self._rubric = scoring.rubric if scoring and rubric is None else rubric
        self._question("?", "a", "b")  # Refuses a rubric that is too long before the run starts.

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], opponents: Sequence[Text], groups: Groups = None
    ) -> list[float]:
        """The chance that each completion beats its opponent. It does not depend on the other `groups`."""
        texts = list(zip(prompts, completions, opponents, strict=True))
        asked = map_shared(lambda x: self._question(*x), texts)
        paths = [([*question, answer], [len(question)]) for question, answers in asked for answer in answers]
        numbers = np.repeat(group_numbers(prompts, groups), 2).tolist()
        logp = np.reshape(read(self._model, paths, numbers, "logp"), (-1, 2))
        return [float(np.exp(first - np.logaddexp(first, second))) for first, second in logp]

    def _question(self, prompt: Text, first: Text, second: Text) -> tuple[list[int], list[int]]:
        limit = self._model.decoder.config.context_length
        try:
            questions, answers, _ = encode_comparison(self._tokenizer, self._rubric, prompt, first, second, limit)
        except UserError as error:
            raise UserError(f"{self._path} cannot judge: {error}.") from error
        return questions[0], answers
