"""The model's side of an episode: its observations as tokens, its turns as text, and how much of the past it sees."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.answers import last_turn, opens_reasoning
from jaxrl_lm.envs._environment import ResetResult, TruncatedText
from jaxrl_lm.envs._tools import CALL_TAGS, find_calls, without_reasoning
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Messages, Text, Tokenizer, with_tool_instructions, without_tool_role
from jaxrl_lm.runtime import restarted_prompt

_NO_TOKEN = -1  # As the last id of a reply that is left out, so that the template closes that reply.
_ALWAYS_RENDERED = 4  # How many of the latest exchanges (a reply and its observation) the template always gets.
_MOST_PROBED = 32  # The most exchanges that are rendered to find out whether a template counts them.


class Renderer:
    """Renders one problem's observations as tokens, and decodes the model's turns. A group shares one."""

    def __init__(self, tokenizer: Tokenizer, reset: ResetResult, chat: bool) -> None:
        self._tokenizer, self._chat = tokenizer, chat and tokenizer.has_template
        self._cache: dict[str, list[int]] = {}
        first, tools, self._runs_calls = reset
        # If the template would not show the tools' schemas, they are written into the prompt.
        self._tools_in_prompt = bool(tools) and not (self._chat and tokenizer.shows_tools(as_messages(first), tools))
        self._tools = None if self._tools_in_prompt else tools
        self._first = with_tool_instructions(as_messages(first), tools) if tools and self._tools_in_prompt else first
        self.prompt = self._format(self._first)

    def opening(self, observation: Text | None = None) -> list[int]:
        """Returns the ids of the prompt, or of a conversation that begins at a later observation."""
        prompt = self.prompt
        if observation is not None:
            is_text = isinstance(self._first, str) and isinstance(observation, str)
            prompt = self._format(restarted_prompt(self._first, observation if is_text else as_messages(observation)))
        if (key := repr(prompt)) not in self._cache:
            literal = self._tokenizer.escape(prompt) if isinstance(prompt, str) else prompt
            self._cache[key] = self._tokenizer.encode_prompt(literal, self._tools)
        return self._cache[key]

    def reply(self, observation: Text, between: Messages, last_id: int) -> list[int]:
        """Returns the ids that follow an action. `between` has the messages from the prompt up to that action."""
        earlier = [*self.prompt, *self._format(between)] if isinstance(self.prompt, list) else []
        arguments = self._format(observation), earlier, last_id
        if (key := repr(arguments)) not in self._cache:
            self._cache[key] = self._tokenizer.encode_observation(*arguments, self._tools)
        return self._cache[key]

    def features(self, exchange: Messages) -> set[Any] | None:
        """Returns what the template could test in a reply and the user's text after it, or None for other exchanges.

        A template can tell texts apart by the strings that it spells, as Qwen3's does by `<tool_response>`.
        """
        if not self._chat:
            return set()
        if not _is_user_text(exchange[1:]):
            return None
        strings, texts = self._tokenizer.template_constants()[0], [x["content"].strip() for x in exchange]
        texts += [x.lower() for x in texts]
        found: set[Any] = {(i, bool(text)) for i, text in enumerate(texts)}
        for i, text in enumerate(texts):
            found.update((i, x, x in text and (text.startswith(x), text.endswith(x))) for x in strings)
        return found

    @functools.cached_property
    def counts_exchanges(self) -> bool:
        """Whether what the template writes after a reply may depend on how many came before, or repeat their text."""
        if not self._chat:
            return False
        most = _ALWAYS_RENDERED + max(self._tokenizer.template_constants()[1], default=0)
        if most > _MOST_PROBED:
            return True
        written = []
        for count in range(1, most + 2):
            between = [{"role": "assistant", "content": f"Reply {count}."}, *as_messages(f"Message {count}.")] * count
            try:
                written.append(self.reply("?", between, _NO_TOKEN))
            except UserError:
                return True
        return any(x != written[0] for x in written)

    def read(self, context: Any, ids: Sequence[int], stop_ids: Sequence[int]) -> str:
        """Decodes a turn. For `Tools` it keeps the tags of calls and of reasoning, even one that the prompt opened."""
        tokenizer = self._tokenizer
        if not self._runs_calls:
            return tokenizer.decode(ids, stop_ids)
        is_cut = ids[-1] not in stop_ids
        ids = ids if is_cut else ids[:-1]
        tags = {i: piece for i in set(ids) if (piece := tokenizer.pieces([i])[0]) in CALL_TAGS}
        opening = "".join(tokenizer.pieces(last_turn(context, tokenizer.stop_ids)))
        text = "<think>" if opens_reasoning(opening) else ""
        for is_tag, run in itertools.groupby(ids, tags.__contains__):
            part = list(run)
            text += "".join(tags[i] for i in part) if is_tag else tokenizer.decode(part, ())
        return TruncatedText(text) if is_cut else text

    def check_calls_are_readable(self) -> None:
        """Refuses a template whose tool calls `find_calls` cannot parse. The model's calls would pass for answers."""
        if not (self._runs_calls and self._tools):
            return
        function = {"name": "look_up", "arguments": {"word": "wren"}}
        tokenizer = self._tokenizer.with_template_inputs(self._tools)

        def written(**reply: Any) -> list[int]:
            return tokenizer.encode_episode(as_messages("?"), [{"role": "assistant", **reply}])[0]

        ids = written(content="", tool_calls=[{"type": "function", "function": function}])
        closing = self.read([], written(content="wren"), tokenizer.stop_ids).partition("wren")[2]
        text = self.read([], ids, tokenizer.stop_ids).removesuffix(closing)
        calls = find_calls(without_reasoning(text), ["look_up"])
        if [{"name": x.name, "arguments": x.arguments} for x in calls] != [function]:
            raise UserError(
                f"the chat template writes a call as {''.join(tokenizer.pieces(ids))!r}, which Tools cannot read. "
                "Use another template, or an environment of your own that reads such calls"
            )

    def _format(self, observation: Text) -> Any:
        """Converts an observation to messages for a chat template, or else to plain text."""
        if self._tools_in_prompt:
            observation = without_tool_role(as_messages(observation))
        return as_messages(observation) if self._chat else as_lines(observation)


def as_messages(observation: Text) -> Messages:
    return [{"role": "user", "content": observation}] if isinstance(observation, str) else observation


def as_lines(observation: Text) -> str:
    return observation if isinstance(observation, str) else "".join(f"{x['content']}\n" for x in observation)


def _is_user_text(observation: Messages) -> bool:
    """Returns whether an observation is a single message from the user, with nothing but text."""
    shapes = [(x["role"], type(x.get("content")), len(x)) for x in observation]
    return shapes == [("user", str, 2)]


class _Exchanges:
    """The replies in the context with their observations, which the template needs to render the next observation.

    To render all of them at every turn would take quadratic time. So where the template does not count them, it gets
    the latest few, and for each of `Renderer.features` the latest that has it.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._all: dict[int, Messages] = {}  # By number.
        self._latest: dict[Any, int] = {}  # By feature, the number of the latest exchange that has it.
        self._first = self._count = 0

    def __len__(self) -> int:
        return self._count - self._first

    def append(self, exchange: Messages) -> None:
        if exchange:
            self._all[self._count] = exchange
            features = self._renderer.features(exchange)
            self._latest |= dict.fromkeys([self._count] if features is None else features, self._count)
        self._count += 1

    def drop_oldest(self) -> None:
        self._all.pop(self._first, None)
        self._first += 1

    def before(self, observation: Text) -> Messages:
        """Returns the messages that the template needs before this observation."""
        numbers: Iterable[int] = self._all
        is_long = len(self._all) > 2 * _ALWAYS_RENDERED
        # The ids that are made up for calls and their results depend on their places.
        if is_long and _is_user_text(as_messages(observation)) and not self._renderer.counts_exchanges:
            recent = itertools.islice(reversed(self._all), _ALWAYS_RENDERED)
            numbers = sorted(x for x in {*self._latest.values(), *recent} if x >= self._first)
        return [message for number in numbers for message in self._all[number]]


def _shortened(observation: Text) -> Iterator[Text]:
    """Yields the observation, and then ever shorter ones in which each text has lost its middle."""

    def shorten(text: str, limit: int) -> str:
        if len(text) <= limit:
            return text
        return f"{text[: limit // 2]}...{text[len(text) - limit // 2 :]}" if limit else ""

    yield observation
    limit = max(len(x["content"]) for x in as_messages(observation))
    while limit:
        limit = limit * 3 // 4
        if isinstance(observation, str):
            yield shorten(observation, limit)
        else:
            yield [x | {"content": shorten(x["content"], limit)} for x in observation]


class History:
    """The sliding context window of one episode. When it is full, the oldest turns are dropped.

    A lack of room must never end an episode, or long turns would be a way to escape an environment's costs.

    Attributes:
      forgot: whether a context has held less than `limit` allows, for lack of room.
    """

    def __init__(self, renderer: Renderer, limit: int | None) -> None:
        self._renderer, self._limit, self._prompt_ids = renderer, limit, renderer.opening()
        # The possible contexts, fullest first. Each is an opening, and then the episode's tokens from a start on.
        self._windows = collections.deque([(self._prompt_ids, 0)] if limit else [], limit)
        self._exchanges = _Exchanges(renderer)
        self._length = 0  # Of all actions and observations so far.
        self._observation: Text = ""
        self.forgot = False

    def add(self, action: Sequence[int], text: str, observation: Text) -> list[int]:
        """Notes a turn and the observation that answered it, and returns the ids of that observation."""
        ids = self._renderer.reply(observation, self._exchanges.before(observation), action[-1])
        start = self._length
        self._length += len(action) + len(ids)
        if self._limit:
            self._windows.append((self._renderer.opening(observation), self._length))
        else:
            self._windows.append((self._prompt_ids, start))  # The prompt stays, as it holds the task.
        # A reply is kept as text, and some templates refuse results after a reply that has no `tool_calls`.
        answer = as_messages(observation)
        has_results = any(x["role"] == "tool" for x in answer)
        self._exchanges.append([] if has_results else [{"role": "assistant", "content": text}, *answer])
        if self._limit and len(self._exchanges) == self._limit:
            self._exchanges.drop_oldest()
        self._observation = observation
        return ids

    def context(self, continued: np.ndarray, room: int) -> np.ndarray:
        """Returns the fullest context of at most `room` tokens. `continued` is the last one and all that followed."""
        while self._windows:
            opening, start = self._windows[0]
            kept = self._length - start
            if len(opening) + kept <= room:
                return np.concatenate([opening, continued[len(continued) - kept :]])
            self._windows.popleft()
            if self._limit is None:
                self._exchanges.drop_oldest()
            self.forgot = True
        for context in self._fallback_contexts():
            if len(context) <= room:
                return np.array(context)
        raise UserError(
            f"max_length less max_new_tokens leaves {room} tokens, which cannot hold even an empty observation. "
            "Raise max_length"
        )

    def _fallback_contexts(self) -> Iterator[list[int]]:
        """Yields contexts for a latest turn that is too long by itself: without the reply, and ever more shortened."""
        if self._limit is None:
            for observation in _shortened(self._observation):
                if _has_text(observation) or not _has_text(self._observation):
                    yield self._prompt_ids + self._renderer.reply(observation, [], _NO_TOKEN)
        # The prompt leaves no room beside it, or `history` lets it go.
        for observation in _shortened(self._observation):
            yield self._renderer.opening(observation)


def _has_text(observation: Text) -> bool:
    return any(x["content"] for x in as_messages(observation))
