"""A Hugging Face sequence classifier as a reward function."""

import collections
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.data import cut_prompt, tokenizer_for
from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import fetch, map_shared, place
from jaxrl_lm.judges._labels import choose_label
from jaxrl_lm.judges._reading import Groups, Outputs, group_numbers, members
from jaxrl_lm.judges._texts import plain
from jaxrl_lm.models import (
    ClassifierConfig,
    DistilBert,
    Scoring,
    Text,
    conversation_ids,
    encode_within,
    load_classifier_params,
    load_hf_tokenizer,
    locate_model,
    read_classifier_config,
    read_decoder_config,
    read_json,
    strip_trailing_padding,
    text_ids,
    to_conversation,
)
from jaxrl_lm.runtime import make_mesh, power_of_two, replicated, round_up, row_shards, sharding

TEMPLATE_COLUMNS = ("tools", "functions", "chat_template_kwargs")  # Of the data, for the chat template.
_TEXTS_PER_DEVICE = 16


class Classifier:
    """A sequence classifier, DistilBERT or any supported decoder, run in float32. An instance is a reward function.

    Args:
      path: a Hugging Face folder or hub name.
      label: the name of the label to score. A model with one output needs none.
      output: `probability`, `log_probability` or `logit`. One output, or a multi-label model, gives its probability
        by a sigmoid. The default is `logit` for a decoder with one output, and otherwise `probability`.
      include_prompt: score the prompt and the completion together, not the completion alone.
      mesh: the devices that share the texts; by default all of this host.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        label: str | None = None,
        *,
        output: str | None = None,
        include_prompt: bool = True,
        mesh: Mesh | None = None,
    ) -> None:
        config, output = _describe(path), output or default_output(path)
        self._label = choose_label(path, config.labels, config.exclusive, label, output)
        self._include_prompt, label = include_prompt, config.labels[self._label.index].lower()
        # The name by which a run records a reward function, and so notices another one on resuming.
        self.__qualname__ = f"Classifier({os.fspath(path)!r}, {label!r}, {output=}, {include_prompt=})"
        mesh = mesh or make_mesh(devices=[x for x in jax.devices() if x.process_index == jax.process_index()])
        self._model = _Decoder(path, mesh) if isinstance(config, Scoring) else _Encoder(path, config, mesh)
        self._tokenizer = self._model._tokenizer

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        """`[texts, labels]`. A text that is longer than the model's context loses its start."""
        return self._model.logits([self._model.encode_text(x) for x in texts], [0] * len(texts))

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], groups: Groups = None, **others: Any
    ) -> list[float]:
        """Scores completions. A group's scores are the same bit for bit, whichever other groups are in the call.

        Args:
          prompts: the prompt of each completion.
          completions: text or messages.
          groups: a label for each completion. Consecutive equal labels are a group, and are run together. By default
            consecutive equal prompts are.
          **others: the data's columns, of which `tools` and `chat_template_kwargs` go to the chat template.

        Returns:
          One score for each completion.
        """
        numbers = group_numbers(prompts, groups)
        names = [name for name in TEMPLATE_COLUMNS if name in others and self._include_prompt]
        columns = [{name: others[name][i] for name in names} for i in range(len(prompts))]
        prompts = prompts if self._include_prompt else [x[:0] for x in prompts]
        ids = map_shared(lambda x: self._model.encode(*x), list(zip(prompts, completions, columns, strict=True)))
        return [float(self._label(x)) for x in self._model.logits(ids, numbers)]


def default_output(path: str | os.PathLike[str]) -> str:
    config = _describe(path)
    return "logit" if isinstance(config, Scoring) and len(config.labels) == 1 else "probability"


def _describe(path: str | os.PathLike[str]) -> Scoring | ClassifierConfig:
    folder = locate_model(path, weights=False)
    if read_json(folder / "config.json").get("model_type") == "distilbert":
        return read_classifier_config(folder)
    scoring = read_decoder_config(folder).scoring
    if scoring is None or scoring.task != Scoring.REWARD:
        raise UserError(f"{path} is not a sequence classifier. Use one, such as the model of a reward_model run.")
    return scoring


class _Decoder:
    def __init__(self, path: str | os.PathLike[str], mesh: Mesh) -> None:
        self._outputs = Outputs(path, mesh)
        self._tokenizer, self._scoring = self._outputs.model.tokenizer, self._outputs.scoring

    def encode_text(self, text: str) -> list[int]:
        return text_ids(self._tokenizer, text, ended=False)

    def encode(self, prompt: Text, completion: Text, columns: Mapping[str, Any]) -> list[int]:
        if not isinstance(prompt, str) and self._tokenizer.has_template:
            encode = functools.partial(conversation_ids, tokenizer_for(self._tokenizer, columns))
            limit = self._outputs.model.decoder.config.context_length
            return encode_within(to_conversation(prompt, completion), encode, limit)
        before, after = plain(prompt, completion)
        text = (before if isinstance(prompt, str) else self._tokenizer.escape(before)) + self._tokenizer.escape(after)
        return text_ids(self._tokenizer, text, ended=len(self._scoring.labels) == 1)

    def logits(self, ids: Sequence[Sequence[int]], numbers: Sequence[int]) -> np.ndarray:
        limit, bos = self._outputs.model.decoder.config.context_length, self._tokenizer.bos_id
        ids = [cut_prompt(strip_trailing_padding(x, self._scoring.pad_id), limit, bos) for x in ids]
        return np.reshape(self._outputs([(x, [len(x) - 1]) for x in ids], numbers), (-1, len(self._scoring.labels)))


class _Encoder:
    def __init__(self, path: str | os.PathLike[str], config: ClassifierConfig, mesh: Mesh) -> None:
        folder, model = locate_model(path), DistilBert(config)
        self._config, self._mesh, self._tokenizer = config, mesh, load_hf_tokenizer(folder)
        self._tokenizer.truncation_side = "left"  # The completion comes last, and must not be what is lost.
        self._params = place(load_classifier_params(folder, model), replicated(mesh))
        self._apply = jax.jit(model.apply)

    def encode_text(self, text: str) -> list[int]:
        # With split_special_tokens, a text that spells [SEP] stays text.
        limit = self._config.context_length
        return self._tokenizer(text, truncation=True, max_length=limit, split_special_tokens=True).input_ids

    def encode(self, prompt: Text, completion: Text, columns: Mapping[str, Any]) -> list[int]:
        return self.encode_text("".join(plain(prompt, completion)))

    def logits(self, ids: Sequence[Sequence[int]], numbers: Sequence[int]) -> np.ndarray:
        """`[texts, labels]`. A device runs one block of one group's texts at a time, in a shape that is the block's."""
        by_shape = collections.defaultdict(list)
        for group in members(numbers):
            group.sort(key=lambda i: len(ids[i]))
            for start in range(0, len(group), _TEXTS_PER_DEVICE):
                block = group[start : start + _TEXTS_PER_DEVICE]
                by_shape[power_of_two(len(block), 1), self._padded_length(len(ids[block[-1]]))].append(block)
        logits, shards = np.zeros((len(ids), len(self._config.labels)), np.float32), row_shards(self._mesh)
        for (size, length), blocks in by_shape.items():
            for start in range(0, len(blocks), shards):
                batch = blocks[start : start + shards]
                rows = {shard * size + j: i for shard, block in enumerate(batch) for j, i in enumerate(block)}
                found = self._run({row: ids[i] for row, i in rows.items()}, shards * size, length)
                logits[list(rows.values())] = found[list(rows)]
        return logits

    def _padded_length(self, length: int) -> int:
        """Two lengths for each doubling keep both the padding and the number of programs small."""
        return min(round_up(length, max(1 << length.bit_length() >> 2, 8)), self._config.context_length)

    def _run(self, texts: Mapping[int, Sequence[int]], rows: int, length: int) -> np.ndarray:
        """The logits `[rows, labels]` of a batch that has `texts` in the given rows, and padding in the others."""
        tokens, lengths = np.zeros((rows, length), np.int32), np.zeros(rows, np.int32)
        for row, ids in texts.items():
            tokens[row, : len(ids)], lengths[row] = ids, len(ids)
        inputs = place((tokens, lengths), sharding(self._mesh, (rows,), ("rows",)))
        return fetch(self._apply({"params": self._params}, *inputs))
