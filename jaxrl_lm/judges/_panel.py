"""All that judges the samples of a run, and what it makes of them together."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.answers import last_turn, opens_reasoning
from jaxrl_lm.judges._function import RewardFunction
from jaxrl_lm.judges._pairwise import compare, win_rates
from jaxrl_lm.judges._services import RewardContext
from jaxrl_lm.judges._spans import check_spans, spread, token_bounds
from jaxrl_lm.judges._texts import assistant_texts, until_last_reply
from jaxrl_lm.models import Text, Tokenizer
from jaxrl_lm.runtime import Trajectory

FIRST_WINS = "first_wins"  # The metric that shows a pairwise judge's bias for the first of two.


@dataclasses.dataclass(frozen=True)
class RewardTerm:
    name: str  # Empty if it is not one of `reward.terms`.
    function: RewardFunction
    gives_spans: bool = False
    weight: float = 1.0


@dataclasses.dataclass
class Response:
    """An episode as the judges see it. It has at least one action."""

    prompt: Text
    columns: dict[str, Any]
    trajectory: Trajectory
    completion: Text
    prompt_ids: Sequence[int] = ()
    is_sampled: bool = True  # The data's own responses count as whole, however much of them fits.
    ended_at_string: bool = False
    has_row: bool = True  # Without one, a function that takes any keyword is not given the columns.


@dataclasses.dataclass
class Grade:
    """About one episode."""

    rewards: np.ndarray  # One per action. All are NaN if it has no score, and 0 if nothing gives scores.
    terms: dict[str, float]  # The unweighted total of each named term, or NaN.
    answer: str | None = None
    preference: np.ndarray | None = None  # Its chance of beating each episode of its group.
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)  # From `log_extra`.

    @property
    def total(self) -> float:
        return float(self.rewards.sum())


@dataclasses.dataclass(frozen=True)
class Grader:
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]
    terms: Sequence[RewardTerm] = ()  # In order of name.
    pairwise: RewardFunction | None = None  # In place of terms.
    answer: RewardFunction | None = None

    @property
    def gives_rewards(self) -> bool:
        return bool(self.terms or self.pairwise)

    @property
    def names(self) -> list[str]:
        return [term.name for term in self.terms if term.name]

    @property
    def functions(self) -> list[RewardFunction]:
        return [*(term.function for term in self.terms), *filter(None, (self.pairwise, self.answer))]

    def grade(self, groups: Sequence[Sequence[Response]], services: RewardContext | None = None) -> list[list[Grade]]:
        """A verdict on each response of each group, in their order. No group may be empty."""
        services = services or RewardContext()
        responses = [x for group in groups for x in group]
        if not responses:
            return []
        completions = [[until_last_reply(x.completion) for x in group] for group in groups]
        episodes, texts = [x.trajectory for x in responses], [x for group in completions for x in group]
        ids = [x.actions for x in episodes]
        numbers = [b for b, group in enumerate(groups) for _ in group]
        flags = {"cut_off": list(map(self._is_cut_off, responses)), "in_reasoning": self._are_in_reasoning(responses)}

        def start(function: RewardFunction, gives_spans: bool = False) -> Callable[[], list[Any]]:
            arguments = function.arguments(responses, texts, ids, numbers) | flags
            if not all(x.has_row for x in responses):
                arguments = {key: x for key, x in arguments.items() if key not in function.offered_columns}
            if gives_spans:  # Offsets count through the messages with nothing between them.
                arguments["texts"] = ["".join(assistant_texts(x)) for x in texts]
            return function.start(arguments, services)

        started = [start(term.function, term.gives_spans) for term in self.terms]  # All first, so async ones overlap.
        scores = [
            self._per_action(term, wait(), episodes, texts) for term, wait in zip(self.terms, started, strict=True)
        ]
        verdicts = [self._combine([x[i] for x in scores], len(own)) for i, own in enumerate(ids)]
        for verdict, answer in zip(verdicts, start(self.answer)() if self.answer else (), strict=False):
            if self.answer and not isinstance(answer, str | None):
                raise self.answer.error(f"must return text or None, not {answer!r:.80}.")
            verdict.answer = answer
        _add_extras(verdicts, services.extras)

        remaining = iter(verdicts)
        nested = [[next(remaining) for _ in group] for group in groups]
        if self.pairwise:
            grouped = [[x.trajectory.actions for x in group] for group in groups]
            rows = [group[0] for group in groups]
            preferences, answers = compare(self.pairwise, rows, completions, grouped, services)
            services.metrics[FIRST_WINS] += answers[~np.isnan(answers)].tolist()
            for group, preference in zip(nested, preferences, strict=True):
                for verdict, rate, chances in zip(group, win_rates(preference), preference, strict=True):
                    verdict.rewards, verdict.preference = _on_last(rate, len(verdict.rewards)), chances
        return nested

    def _are_in_reasoning(self, responses: Sequence[Response]) -> list[bool]:
        """For each response, whether its prompt ends inside a block of reasoning."""

        @functools.cache
        def opens(prompt_ids: tuple[int, ...]) -> bool:
            return opens_reasoning(self.tokenizer.decode(last_turn(prompt_ids, self.tokenizer.stop_ids), ()))

        return [x.is_sampled and opens(tuple(x.prompt_ids)) for x in responses]

    def _is_cut_off(self, response: Response) -> bool:
        """Whether it ran out of tokens in its last message, or out of turns while it was still calling tools."""
        completion, trajectory = response.completion, response.trajectory
        has_stopped = response.ended_at_string or trajectory.actions[-1] in self.stop_ids
        ends_with_result = not isinstance(completion, str) and completion[-1]["role"] == "tool"
        return response.is_sampled and (not has_stopped or (ends_with_result and not trajectory.terminated))

    def _combine(self, scores: Sequence[np.ndarray], length: int) -> Grade:
        """As in TRL, a term without a score adds nothing, and an episode has no score only if no term has."""
        pairs = list(zip(self.terms, scores, strict=True))
        given = [np.float32(term.weight) * x for term, x in pairs if not np.isnan(x[-1])]
        rewards = sum(given, _on_last(0 if given or not pairs else np.nan, length))
        return Grade(rewards, {term.name: float(x.sum()) for term, x in pairs if term.name})

    def _per_action(
        self, term: RewardTerm, results: Sequence[Any], episodes: Sequence[Trajectory], texts: Sequence[Text]
    ) -> list[np.ndarray]:
        if not term.gives_spans:
            return [_on_last(x, len(e.actions)) for x, e in zip(term.function.numbers(results), episodes, strict=True)]
        return [self._spread(term.function, *x) for x in zip(results, episodes, texts, strict=True)]

    def _spread(self, function: RewardFunction, spans: Any, episode: Trajectory, completion: Text) -> np.ndarray:
        if spans is None:
            return _on_last(np.nan, len(episode.actions))
        text, (decoded, bounds) = (
            "".join(assistant_texts(completion)),
            token_bounds(self.tokenizer, episode, self.stop_ids),
        )
        if not text.startswith(decoded.rstrip("\ufffd")):
            raise function.error(
                f"gives spans of {text!r:.60}, but its tokens spell {decoded!r:.60}, so they cannot be placed. "
                "Score whole completions instead."
            )
        try:
            return spread(check_spans(spans, len(text)), bounds)
        except ValueError as error:
            raise function.error(
                f"must return None or a list of (start, end, value) for each completion, with 0 <= start <= end <= "
                f"its length. For one of {len(text)} characters it gave {error.args[0]!r:.60}."
            ) from error


def _on_last(score: float, length: int) -> np.ndarray:
    rewards = np.full(length, score * 0, np.float32)
    rewards[-1] = score
    return rewards + 0  # Not -0.


def _add_extras(verdicts: Sequence[Grade], extras: Mapping[str, Sequence[Any]]) -> None:
    for column, values in extras.items():
        for verdict, value in zip(verdicts, values if len(values) == len(verdicts) else (), strict=False):
            verdict.extras[column] = value
