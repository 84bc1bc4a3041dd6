"""Hands a judge episodes that spell given texts, and makes tiny classifiers."""

import types

import jax
import numpy as np

from jaxrl_lm import rollouts
from jaxrl_lm.config import make_config
from jaxrl_lm.data import DataRow, Table
from jaxrl_lm.runtime import Trajectory, describe_model
from jaxrl_lm.training import build_graders
from tests import tiny
from tests.helpers import single_device


class Bench:
    def __init__(self, folder):
        self.policy = describe_model(folder, single_device(), "float32")

    def ids(self, text):
        return self.policy.tokenizer.encode_response("?", text)[0]

    def rollout(self, settings, texts, rewards=None, *, prompt="Hi", length=8, columns=None, **options):
        """`settings` are keys under `reward`. `texts` has a list of texts or trajectories for each group.

        `rewards` are those that each episode has already. The options are `completions`, `from_data` and `progress`.
        """
        config, tokenizer = make_config({f"reward.{key}": x for key, x in settings.items()}), self.policy.tokenizer
        table = Table("rows", rows=[DataRow(1, prompt, [], columns or {})])
        (grader,) = build_graders(config.reward, self.policy, tokenizer.stop_ids, [table])
        models, prompt_ids = {"policy": self.policy}, tuple(tokenizer.encode_prompt(prompt))
        codec, from_data = rollouts.make_role_tokenizers(models, None)["policy"], options.get("from_data", False)

        def episode(row, g):
            completion = options["completions"][row.id][g] if "completions" in options else None
            trajectory, rank = self._trajectory(texts[row.id][g]), g if from_data else None
            given = rollouts.given_episode(codec, prompt, prompt_ids, trajectory, completion, rank)
            return given.replace(row=row, reward=rewards) if rewards else given.replace(row=row)

        async def score(rows, lm):
            groups = [rollouts.Group([episode(x, g) for g in range(len(texts[0]))], ordered=from_data) for x in rows]
            return await lm.score(groups, add=True)

        rows = [rollouts.Row(b + 1, b, prompt, columns or {}, prompt_ids) for b in range(len(texts))]
        defaults = rollouts.SampleDefaults("policy", 1, 1.0, length)
        inputs = rollouts.RolloutInputs(models, jax.random.key(0), defaults, grader, progress=options.get("progress"))
        [groups], _, log = rollouts.run_programs(
            rollouts.Program(score), rows, rollouts.RolloutSettings(256, 1), inputs
        )
        groups = list(map(rollouts.best_first, groups))
        arrays = rollouts.to_arrays(groups, (len(texts), len(texts[0]), length))
        return types.SimpleNamespace(groups=groups, arrays=arrays, log=log, counts=log.summary())

    def _trajectory(self, text):
        return text if isinstance(text, Trajectory) else Trajectory(self.ids(text), [0] * len(self.ids(text)))


def texts_of(rollout):
    return [[x.text for x in group if x.token_ids] for group in rollout.groups]


def write_classifier(folder, kind, labels, **changes):
    """The tiny Llama, whose logits for tokens 7, 8, ... become its labels. A token classifier adds label / 2."""
    names = {str(i): f"LABEL_{i}" for i in range(labels)}
    tiny.write_model(folder, "llama", architectures=[f"LlamaFor{kind}Classification"], id2label=names, **changes)
    weights = tiny.read_weights(folder)
    weights["score.weight"] = weights.pop("lm_head.weight")[7 : 7 + labels]
    tiny.write_weights(folder, weights | ({"score.bias": np.arange(labels, dtype="f") / 2} if kind == "Token" else {}))
    return folder
