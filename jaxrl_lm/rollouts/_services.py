"""The work of programs that runs on the mesh: sampling, reading and reward models.

All hosts do it together, so a request is a topic and a payload of plain data.
"""

import dataclasses
import functools
import importlib
import itertools
import math
import queue
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.judges import FIRST_WINS, Dispatch, Grade, Grader, Response, RewardContext, TrainerProgress
from jaxrl_lm.rollouts._episode import Episode, Score
from jaxrl_lm.rollouts._jobs import Program
from jaxrl_lm.rollouts._lm import as_tuple
from jaxrl_lm.rollouts._row import RoleTokenizer, make_role_tokenizers
from jaxrl_lm.runtime import Trajectory, TrajectoryGroup, longest_path, read_groups
from jaxrl_lm.sampling import Engine, Request, Sample, default_memory, share_memory
from jaxrl_lm.timeouts import drain, run_in_thread, set_result

if TYPE_CHECKING:
    from jaxrl_lm.rollouts._session import RolloutInputs, RolloutSettings


class Names:
    """Names guides, critics and programs so that another host finds its own copy. On one host each is its own name."""

    def __init__(self, program: Program, inputs: "RolloutInputs", hosts: int) -> None:
        self._is_alone = hosts == 1
        parts, defaults = list(program.parts()), inputs.defaults
        hyperparameters = [x for part in parts for x in part.values.values()]
        self._known = [*parts, defaults.guide, *as_tuple(defaults.critic), *hyperparameters]

    def is_known(self, value: Any) -> bool:
        """Whether every host was given it."""
        return any(value is x for x in self._known)

    def of(self, value: Any) -> Any:
        if self._is_alone:
            return value
        if not (callable(value) or isinstance(value, Program)):
            return "plain", value
        if self.is_known(value):
            return "known", [x is value for x in self._known].index(True)
        is_record = dataclasses.is_dataclass(value)
        definition = type(value) if is_record else value
        if "<" in getattr(definition, "__qualname__", "<"):
            raise UserError("On several hosts, a guide must be a function or a dataclass at the top level of a module.")
        fields = {name: self.of(x) for name, x in vars(value).items()} if is_record else None
        return "defined", (definition.__module__, definition.__qualname__, fields)

    def find(self, name: Any) -> Any:
        """The inverse of `of`."""
        if self._is_alone:
            return name
        kind, contents = name
        if kind != "defined":
            return self._known[contents] if kind == "known" else contents
        module, path, fields = contents
        found: Any = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        return found if fields is None else found(**{key: self.find(x) for key, x in fields.items()})


class Models:
    """The roles of a session. Any thread may describe a request, and the driver's serves it."""

    def __init__(self, settings: "RolloutSettings", inputs: "RolloutInputs", names: Names) -> None:
        self._settings, self._inputs, self._models, self._names = settings, inputs, inputs.models, names
        self.codecs = make_role_tokenizers(inputs.models, settings.stop_ids)
        self._engines: list[tuple[Any, Engine]] = []  # By topic, which may hold a guide that has no hash.

    def codec_of(self, role: str) -> RoleTokenizer:
        if role not in self.codecs:
            known = ", ".join(self.codecs)
            raise UserError(
                f"There is no role {role}.{did_you_mean(str(role), self.codecs)} The roles are: {known}. "
                "Another model becomes one through roles.NAME.path."
            )
        return self.codecs[role]

    def heads_of(self, role: str) -> list[str]:
        return list(self._models[role].params.get("heads", ()))

    def max_length_of(self, role: str) -> int:
        return min(self._settings.max_length, self._models[role].decoder.config.context_length)

    def check_length(self, groups: Sequence[TrajectoryGroup], role: str) -> None:
        if (longest := longest_path(groups)) > (limit := self.max_length_of(role)):
            raise UserError(f"An episode has {longest} tokens with its context, more than {limit}. Raise max_length.")

    def sampling_topic(self, role: str, guide: Any, critic: Any, max_new_tokens: int) -> Any:
        """Requests with equal topics share an engine."""
        critics = as_tuple(critic)
        if critics and guide is None:
            raise UserError("critic is given, but would have no effect without a guide.")
        for name in critics:
            if isinstance(name, str) and self.codec_of(name).vocabulary != self.codec_of(role).vocabulary:
                raise UserError(f"A guide reads the tokens of {role}, but {name} has another tokenizer.")
        # A guide sees arrays of the length of a whole sample, so its engine is compiled for one limit.
        length = None if guide is None else max(max_new_tokens, self._inputs.defaults.max_new_tokens)
        return role, self._names.of(guide), tuple(map(self._names.of, critics)), length

    @property
    def is_busy(self) -> bool:
        return any(engine.busy for _, engine in self._engines)

    def submit(self, ticket: Hashable, topic: Any, request: Mapping[str, Any], keep: bool) -> None:
        if not any(known == topic for known, _ in self._engines):
            self._engines.append((topic, self._make_engine(*topic)))
            if len(self._engines) > 1 and (memory := self._memory_for([x for x, _ in self._engines])) is not None:
                share_memory([engine for _, engine in self._engines], memory)
        engine = next(engine for known, engine in self._engines if known == topic)
        engine.submit(ticket, Request(**request), keep)

    def tick(self) -> list[tuple[Hashable, list[Sample]]]:
        """Advances every engine, and gives the requests that are done."""
        return [done for _, engine in self._engines if engine.busy for done in engine.tick()]

    def read(self, topic: tuple[str, tuple[str, ...]], payloads: Sequence[Any]) -> Sequence[Any]:
        """Each payload lists groups, as a prompt and the fields of its trajectories."""
        role, names = topic
        calls = [
            [TrajectoryGroup(prompt, [Trajectory(**x) for x in own]) for prompt, own in payload] for payload in payloads
        ]
        return read_groups(self._models[role], calls, names, self._settings.temperature)

    def judge(self, place: int, payloads: Sequence[Mapping[str, list[Any]]]) -> Sequence[Any]:
        """Each payload has the keywords for the grader's function at `place`."""
        assert self._inputs.grader
        return self._inputs.grader.functions[place].call_together(payloads)

    def close(self) -> None:
        """Frees the engines' caches and their copies of the weights."""
        self._engines = []

    def _memory_for(self, topics: Sequence[Any]) -> int | None:
        """For the engines of these topics together. Each has its own copy of the weights of its role and critics."""
        if self._settings.engine_memory is not None:
            return self._settings.engine_memory
        names = [x for role, _, critics, _ in topics for x in (role, *map(self._names.find, critics))]
        return default_memory([self._models[x] for x in names if isinstance(x, str)], self._models.values())

    def _make_engine(self, role: str, guide: Any, critics: Sequence[Any], max_new_tokens: int | None) -> Engine:
        model, settings, length = self._models[role], self._settings, self.max_length_of(role)
        return Engine(
            model,
            sequences=settings.sequences,
            memory=self._memory_for([(role, guide, critics, max_new_tokens)]),
            slots=settings.slots,
            max_length=length,
            stop_ids=self.codecs[role].stop_ids,
            guide=self._names.find(guide),
            critics=[self._models[x] if isinstance(x, str) else x for x in map(self._names.find, critics)],
            max_new_tokens=max_new_tokens,
        )


class _Call(NamedTuple):
    episodes: Sequence[Episode]
    id: int
    add: bool
    log: bool
    future: Future[list[Episode]]


class RolloutLog:
    """Means and sums by name. Any thread may add to them, and their order does not matter."""

    def __init__(self) -> None:
        self.means: dict[str, list[float]] = {}
        self.sums: dict[str, list[int]] = {}

    def add(self, name: str, *values: float) -> None:
        self.means.setdefault(name, []).extend(values)

    def count(self, name: str, *numbers: int) -> None:
        self.sums.setdefault(name, []).extend(numbers)

    def include(self, means: Mapping[str, Iterable[float]], sums: Mapping[str, Iterable[int]]) -> None:
        for name, values in means.items():
            self.add(name, *values)
        for name, numbers in sums.items():
            self.count(name, *numbers)

    def summary(self) -> dict[str, float]:
        sums: dict[str, float] = {name: sum(numbers) for name, numbers in self.sums.items()}
        return dict(sorted((sums | {name: mean(values) for name, values in self.means.items()}).items()))


def mean(values: Iterable[float]) -> float:
    """A mean that leaves out NaN, and whose rounding does not depend on the order."""
    known = sorted(x for x in values if not math.isnan(x))
    return sum(known) / len(known) if known else math.nan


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
