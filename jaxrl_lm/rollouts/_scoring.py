"""Serves `lm.score`: the groups that are ready together go to the judges in one call, beside the decoding."""

import dataclasses
import functools
import itertools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jaxrl_lm.errors import UserError
from jaxrl_lm.judges import FIRST_WINS, Dispatch, Grade, Grader, Response, RewardContext, TrainerProgress
from jaxrl_lm.rollouts._episode import Episode, Score
from jaxrl_lm.rollouts._log import RolloutLog, mean
from jaxrl_lm.rollouts._row import RoleTokenizer
from jaxrl_lm.timeouts import drain, run_in_thread, set_result


class _Call(NamedTuple):
    episodes: Sequence[Episode]
    id: int
    add: bool
    log: bool
    future: Future[list[Episode]]


class Scorer:
    """`dispatch` says where each function is called, `wake` asks for a `flush`, and `fail` is told of any failure."""

    def __init__(
        self,
        grader: Grader,
        progress: TrainerProgress | None,
        log: RolloutLog,
        dispatch: Dispatch,
        wake: Callable[[], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self._grader, self._progress, self._log, self._dispatch, self._fail = grader, progress, log, dispatch, fail
        self._wake = wake
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()

    def submit(self, episodes: Sequence[Episode], call_id: int, *, add: bool, log: bool) -> Future[list[Episode]]:
        for function in self._grader.functions:
            if function.columns and any(x.row is None for x in episodes):
                raise UserError(f"{function.name} takes the column {function.columns[0]}, so give lm.sample a row=.")
        if len({x._codec.vocabulary for x in episodes}) > 1:
            raise UserError("The episodes of one call of lm.score must have the same tokenizer.")
        call = _Call(episodes, call_id, add, log, Future())
        self._calls.put(call)
        self._wake()
        return call.future

    def flush(self) -> None:
        """Starts on all calls so far. Each batch has a thread of its own, so that a slow one holds up no other."""
        batches: dict[tuple[RoleTokenizer, bool, bool], list[_Call]] = {}
        for call in drain(self._calls):
            has_rows = all(x.row for x in call.episodes)
            batches.setdefault((call.episodes[0]._codec, call.log, has_rows), []).append(call)
        for (codec, log, _), calls in batches.items():
            calls.sort(key=lambda call: getattr(call.episodes[0].row, "id", 0))
            run_in_thread(functools.partial(self._score, calls, codec, log))

    def _score(self, calls: Sequence[_Call], codec: RoleTokenizer, log: bool) -> None:
        try:
            grader = dataclasses.replace(self._grader, tokenizer=codec.tokenizer, stop_ids=codec.stop_ids)
            services = RewardContext(self._progress, self._dispatch)
            groups = [(call, places) for call in calls for places in _by_row(call.episodes)]
            episodes = [[call.episodes[i] for i in places] for call, places in groups]
            verdicts = grader.grade([list(map(_as_response, group)) for group in episodes], services)
            if log:
                self._note(list(itertools.chain(*episodes)), list(itertools.chain(*verdicts)), services)
            results = {call.future: list(call.episodes) for call in calls}
            for (call, places), own in zip(groups, verdicts, strict=True):
                ids = [(call.id, i) for i in places]
                for i, verdict in zip(places, own, strict=True):
                    results[call.future][i] = self._with_verdict(call.episodes[i], verdict, (call.id, i), ids, call.add)
            for future, scored in results.items():
                set_result(future, scored)
        except BaseException as error:
            self._fail(error)

    def _with_verdict(
        self, episode: Episode, verdict: Grade, own_id: tuple[int, int], ids: Sequence[tuple[int, int]], add: bool
    ) -> Episode:
        wins = {} if verdict.preference is None else dict(zip(ids, verdict.preference.tolist(), strict=True))
        episode = dataclasses.replace(
            episode, _score=Score(own_id, verdict.terms, verdict.answer, wins, verdict.extras)
        )
        if not self._grader.gives_rewards:
            return episode
        earlier = np.asarray(episode._rewards if add and episode._rewards is not None else 0, np.float32)
        return dataclasses.replace(episode, _rewards=earlier + verdict.rewards)

    def _note(self, episodes: Sequence[Episode], verdicts: Sequence[Grade], services: RewardContext) -> None:
        """Means leave out the episodes that have a `kind`."""
        own = [verdict for x, verdict in zip(episodes, verdicts, strict=True) if not x._is_auxiliary]
        for name in self._grader.names:
            self._log.add(f"reward/{name}", *(x.terms[name] for x in own))
        for name, values in services.metrics.items():
            # A call counts by its size, so that the step's mean does not depend on which groups were ready together.
            weight = len(values) if name == FIRST_WINS else len(episodes)
            self._log.add(f"judge/{name}", *[mean(values)] * weight)
        if self._grader.answer:
            self._log.add("unparsed", *(float(x.answer is None) for x in own))
        if self._grader.gives_rewards:
            self._log.count("missing_rewards", sum(int(np.isnan(x.total)) for x in verdicts))


def _by_row(episodes: Sequence[Episode]) -> list[list[int]]:
    """The places of each row's episodes. Those without a row go together if they have one context."""
    places: dict[object, list[int]] = {}
    for i, episode in enumerate(episodes):
        places.setdefault(episode.row.id if episode.row else episode._prompt_ids, []).append(i)
    return list(places.values())


def _as_response(episode: Episode) -> Response:
    columns: dict[str, Any] = dict(episode.row._columns) if episode.row else {}
    return Response(
        episode._prompt,
        columns,
        episode._trajectory,
        episode._as_completion(),
        episode._prompt_ids,
        is_sampled=episode._rank is None,
        has_row=episode.row is not None,
        ended_at_string=episode.stop_reason == "string",
    )
