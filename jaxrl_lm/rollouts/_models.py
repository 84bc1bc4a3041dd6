"""The work of programs that runs on the mesh: sampling, reading and reward models.

All hosts do it together, so a request is a topic and a payload of plain data.
"""

import dataclasses
import functools
import importlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.rollouts._inputs import RolloutInputs, RolloutSettings, make_role_tokenizers
from jaxrl_lm.rollouts._lm import as_tuple
from jaxrl_lm.rollouts._program import Program
from jaxrl_lm.rollouts._row import RoleTokenizer
from jaxrl_lm.runtime import Trajectory, TrajectoryGroup, longest_path, read_groups
from jaxrl_lm.sampling import Engine, Request, Sample, default_memory, share_memory


class Names:
    """Names guides, critics and programs so that another host finds its own copy. On one host each is its own name."""

    def __init__(self, program: Program, inputs: RolloutInputs, hosts: int) -> None:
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

    def __init__(self, settings: RolloutSettings, inputs: RolloutInputs, names: Names) -> None:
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
