"""Text to token ids and back.

A prompt and what follows it are always encoded apart, so a prompt has the same ids beside every response and in the
sampler, and no token straddles the boundary.
"""

import copy
import dataclasses
import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._adapting import QUESTION
from jaxrl_lm.models._chat import (
    REWRITES,
    render_after_reply,
    render_closing,
    render_conversation,
    render_prompt,
    render_turn,
)
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._messages import Messages, Text, Tools, is_trained, normalize_messages, to_conversation
from jaxrl_lm.models._template import Template, constants
from jaxrl_lm.models._tokenizer_files import load_hf_tokenizer
from jaxrl_lm.models._tokenizer_specs import SPLITTER, build, without_image_token, without_prefix_space

Rewrites = list[tuple[int, list[int]]]  # As in a Trajectory.
_REASONING_TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]")


class Tokenizer:
    """A model's tokenizer, chat template and stop tokens. Templates that print the date are given `date`."""

    def __init__(self, folder: Path) -> None:
        self._hf = load_hf_tokenizer(folder)
        self._template = Template(self._hf, self.escape, datetime.date.today())
        spec = without_image_token(json.loads(self._hf.backend_tokenizer.to_str()))
        controls = [token for token in spec["added_tokens"] if token["special"]]
        for token in controls:
            token["normalized"] = False
        spellings = "|".join(re.escape(token["content"]) for token in controls) or "(?!)"
        self._controls = re.compile(f"(?={spellings}).")
        self._hidden_ids = {token["id"] for token in controls if token["content"] not in _REASONING_TAGS}
        self._opening = build(spec)
        self._continuing = build(without_prefix_space(spec))
        self._drops_last_space = self._open("a ") == self._open("a")

        bos = self._hf.bos_token_id
        self.bos_id: int | None = bos
        self._adds_bos = bos is not None and self._hf("a")["input_ids"][0] == bos
        self.eos_id: int | None = self._hf.eos_token_id
        closing = self._continue(render_closing(self._template).strip())
        added = {token["id"] for token in spec["added_tokens"]}
        # The token with which the chat template closes a reply, unless it does so with ordinary text.
        self.end_of_turn_id = closing[0] if closing and closing[0] in added else None
        self.stop_ids = self._stop_ids(folder, closing)
        self.size: int = self._opening.get_vocab_size()

    @property
    def date(self) -> datetime.date:
        return self._template.date

    @date.setter
    def date(self, date: datetime.date) -> None:
        self._template.date = date

    def with_template_defaults(self, kwargs: Mapping[str, Any] | None) -> "Tokenizer":
        """`with_template_inputs` for a setting of the user's, in which a variable that is never read is a mistake."""
        if not isinstance(kwargs, Mapping | None):
            raise UserError(f"chat_template_kwargs must be a dictionary, not {kwargs!r:.40}.")
        for name in kwargs or ():
            if not re.search(rf"\b{re.escape(str(name))}\b", str(self._hf.chat_template or "")):
                cause = "the chat template never reads it" if self.has_template else "the model has no chat template"
                raise UserError(f"chat_template_kwargs.{name} is set, but would have no effect: {cause}. Remove it.")
        return self.with_template_inputs(kwargs=kwargs)

    def with_template_inputs(self, tools: Tools = None, kwargs: Mapping[str, Any] | None = None) -> "Tokenizer":
        """A cheap copy whose chat template is also given these tools and variables."""
        if not tools and not kwargs:
            return self
        other, template = copy.copy(self), self._template
        kwargs = {**template.kwargs, **(kwargs or {})}
        other._template = dataclasses.replace(template, tools=tools or template.tools, kwargs=kwargs)
        return other

    def has_same_ids(self, other: "Tokenizer") -> bool:
        return other is self or other._opening.get_vocab() == self._opening.get_vocab()

    @property
    def has_template(self) -> bool:
        return bool(self._hf.chat_template)

    def template_constants(self) -> tuple[frozenset[str], frozenset[int]]:
        """The strings, stripped, and the whole numbers in the chat template's code."""
        source = self._hf.chat_template  # There may be several, by name.
        return constants(source if isinstance(source, str) else "".join(source.values()))

    def shows_tools(self, messages: Messages, tools: Tools) -> bool:
        """Whether the chat template tells the model of its tools."""
        template = self.with_template_inputs(tools)._template
        return template.shows_tools(normalize_messages(messages)) or template.shows_tools([QUESTION])

    def encode_prompt(self, prompt: Text, tools: Tools = None) -> list[int]:
        """Text gets one BOS if the tokenizer adds one. Messages get what the template writes, and nothing more."""
        if not isinstance(prompt, str):
            return self._open(render_prompt(self.with_template_inputs(tools)._template, normalize_messages(prompt)))
        ids = self._open(prompt)
        start = self.bos_id if self.bos_id is not None else self.eos_id
        if start is not None and (not ids or (self._adds_bos and ids[0] != start)):
            return [start, *ids]  # The first action needs a state, even after an empty prompt.
        if not ids:
            raise UserError("the prompt is empty, and the tokenizer has no token to begin a text with")
        return ids

    @property
    def pad_id(self) -> int | None:
        return self._hf.eos_token_id if self._hf.pad_token is None else self._hf.pad_token_id

    @property
    def pad_token(self) -> str | None:
        return self._hf.eos_token if self._hf.pad_token is None else self._hf.pad_token

    def encode_text(self, text: str, *, add_eos: bool) -> list[int]:
        ids = self.encode_prompt(text)
        return [*ids, self.eos_id] if add_eos and self.eos_id not in (None, ids[-1]) else ids

    def encode_conversation(self, messages: Messages) -> list[int]:
        return self._open(render_conversation(self._template, normalize_messages(messages)))

    def encode_response(self, prompt: Text, response: Text) -> tuple[list[int], list[int]]:
        """The ids that follow the prompt's and, for each, the turn in which the policy chose it, or -1 for context.

        Text ends with one EOS. An assistant's message ends at its stop token, as it would when sampled.
        """
        if isinstance(prompt, str):
            assert isinstance(response, str)
            # After an empty prompt the response opens the text, and the prompt's one token is its BOS.
            ids = self._continue(response, prompt) if prompt else self._open(response)
            if not prompt and ids[:1] == self.encode_prompt(""):
                del ids[0]
            if self.eos_id is not None and not (ids and ids[-1] in self.stop_ids):
                ids.append(self.eos_id)
            return ids, [0] * len(ids)
        ids, turns, rewrites = self.encode_episode(prompt, response)
        if rewrites:
            raise UserError(REWRITES)
        return ids, turns

    def encode_episode(
        self, prompt: Text, response: Text, limit: int | None = None
    ) -> tuple[list[int], list[int], Rewrites]:
        """`encode_response`, and a context of its own for each reply before which the template changes earlier text.

        Qwen3's does, as it drops the reasoning of earlier turns. Replies with weight 0 are context. Each reply
        takes a rendering of all before it, so none is encoded once there are more than `limit` ids.
        """
        if isinstance(prompt, str):
            return *self.encode_response(prompt, response), []
        prompt = normalize_messages(prompt)
        messages = to_conversation(prompt, response)
        ids: list[int] = []
        turns: list[int] = []
        rewrites: Rewrites = []
        seen = render_prompt(self._template, prompt)
        first = len(messages) - (1 if isinstance(response, str) else len(normalize_messages(response)))
        replies = [i for i in range(first, len(messages)) if is_trained(messages[i])]
        for turn, i in enumerate(replies):
            before, reply = render_turn(self._template, messages[: i + 1])
            reply = self._until_stop(reply)
            if i < len(prompt):  # The prompt has the opening of this reply.
                if not (before + reply).startswith(seen):
                    raise UserError("the chat template does not write the response as a continuation of the prefill")
                before, reply = seen, (before + reply)[len(seen) :]
            if before.startswith(seen):
                context = self._continue(before[len(seen) :])
            else:
                context = []
                if ids:
                    last = replies[turn - 1]
                    context = self.encode_observation(messages[last + 1 : i], messages[:last], ids[-1])
                rewrites.append((len(ids) + len(context), self._open(before)))
            actions = self._continue(reply, before)
            if i == replies[-1] and self.eos_id is not None and not (actions and actions[-1] in self.stop_ids):
                actions.append(self.eos_id)  # The template closes a reply with nothing at which a sample could stop.
            ids += context + actions
            turns += [-1] * len(context) + [turn] * len(actions)
            seen = before + reply
            if limit is not None and len(ids) > limit:
                break
        return ids, turns, rewrites

    def encode_observation(self, observation: Text, earlier: Messages, last_id: int, tools: Tools = None) -> list[int]:
        """The ids between an action that ended with `last_id` and the next action. The action's own ids are not needed.

        For messages they are what the template writes after an assistant's message that follows `earlier`. That begins
        with the message's closing token, unless the action has already given one.
        """
        if isinstance(observation, str):
            return self._continue(self.escape(observation))
        template = self.with_template_inputs(tools)._template
        text = render_after_reply(template, normalize_messages(earlier), normalize_messages(observation))
        encoding = self._continuing.encode(text, add_special_tokens=False)
        closers = self.stop_ids if last_id in self.stop_ids else (last_id,)
        for i, (token, (start, _)) in enumerate(zip(encoding.ids, encoding.offsets, strict=True)):
            if text[:start].strip():
                break
            if token in closers:
                return encoding.ids[i + 1 :]
        return encoding.ids

    def decode(self, ids: Sequence[int], stop_ids: Sequence[int]) -> str:
        """The text of a response, without control tokens and without the stop token that ended it.

        The tags around reasoning stay even if they are control tokens, so that a reward can tell it from the answer.
        """
        ids = list(ids)
        if ids and ids[-1] in stop_ids:
            ids.pop()
        if not self._hidden_ids.isdisjoint(ids):
            ids = [i for i in ids if i not in self._hidden_ids]
        return self._continuing.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. A character that spans several tokens goes to the last of them."""
        pieces, pending = [], []
        for number, token in enumerate(ids, 1):
            pending.append(token)
            text = self._continuing.decode(pending, skip_special_tokens=False)
            if text.endswith("\ufffd") and len(pending) < 8 and number < len(ids):
                text = ""
            else:
                pending.clear()
            pieces.append(text)
        return pieces

    def _open(self, text: str) -> list[int]:
        return self._opening.encode(text, add_special_tokens=False).ids

    def _continue(self, text: str, earlier: str = "") -> list[int]:
        """A space that the tokenizer has dropped from the end of `earlier` goes to the start of `text`."""
        text = f" {text}" if self._drops_last_space and earlier[-1:].isspace() else text
        return self._continuing.encode(text, add_special_tokens=False).ids

    def _until_stop(self, text: str) -> str:
        encoding = self._continuing.encode(text, add_special_tokens=False)
        ends = [end for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True) if token in self.stop_ids]
        return text[: ends[-1]] if ends else text

    def _stop_ids(self, folder: Path, closing: list[int]) -> tuple[int, ...]:
        """The EOS ids of the tokenizer and of both configs. No other generation setting is ever inherited."""
        paths = folder / "config.json", folder / "generation_config.json"
        configs, ids = [read_json(path) if path.is_file() else {} for path in paths], {self.eos_id}
        for found in (config.get("eos_token_id") for config in configs):
            ids.update(found if isinstance(found, list) else [found])
        if ids.isdisjoint(closing):  # Base models, and some Gemmas, omit the token that ends a reply.
            ids.add(self.end_of_turn_id)
        return tuple(sorted(i for i in ids if i is not None))

    def escape(self, value: Any) -> Any:
        """Keeps text that spells a control token from becoming one."""
        if isinstance(value, str):
            return self._controls.sub(rf"\g<0>{SPLITTER}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(x) for key, x in value.items()}
        return [self.escape(x) for x in value] if isinstance(value, list) else value
