"""A reward model's scores for a group are the same bit for bit, whichever other groups are in the call."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.judges import FollowUpReward, PairwiseJudge, ProcessRewardModel
from jaxrl_lm.models import DistilBert
from tests import tiny
from tests.helpers import single_device
from tests.judges.bench import write_classifier

# The first two have one prompt, so only their labels tell them apart.
GROUPS = [
    ("Hi", ["b\nc", "a"]),
    ("Hi", ["a much longer\nanswer, " * 2, "", "b\nd"]),
    ("Why?", ["So."]),
    ("Up", ["down\n!", "left"]),
]


def write_distilbert(folder):
    sizes = {"dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 64}
    config = {"model_type": "distilbert", "vocab_size": tiny.VOCAB, "id2label": {"0": "bad", "1": "good"}, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    model, rng = DistilBert.from_config(folder), np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), int), np.ones(1, int))["params"]
    weights = {
        f"{module}.{'bias' if leaf == 'bias' else 'weight'}": rng.normal(
            leaf == "scale", 0.3, x.shape[::-1] if leaf == "kernel" else x.shape
        ).astype(np.float32)
        for (module, leaf), x in flatten_dict(shapes).items()
    }
    tiny.write_weights(folder, weights)
    return tiny.write_tokenizer(folder, adds_bos=True)


def comparer(folder, mesh):
    judge = PairwiseJudge(tiny.write_model(folder, "llama", max_position_embeddings=256), "Be kind.", mesh=mesh)
    return lambda prompts, completions, **groups: judge(prompts, completions, ["No"] * len(prompts), **groups)


SCORERS = {
    "distilbert": lambda folder, mesh: jaxrl_lm.Classifier(write_distilbert(folder), "good", mesh=mesh),
    "decoder": lambda folder, mesh: jaxrl_lm.Classifier(write_classifier(folder, "Sequence", 2), "label_1", mesh=mesh),
    "steps": lambda folder, mesh: ProcessRewardModel(write_classifier(folder, "Token", 2), mesh=mesh),
    "comparer": comparer,
    "follow_ups": lambda folder, mesh: FollowUpReward(tiny.write_model(folder, "llama"), mesh=mesh),
}


@pytest.mark.parametrize(("name", "devices"), [*((name, 1) for name in SCORERS), ("distilbert", 2), ("decoder", 2)])
def test_a_group_scores_the_same_in_any_company(tmp_path, name, devices):
    scorer = SCORERS[name](tmp_path, jaxrl_lm.make_mesh(devices=jax.devices()[:devices]))

    def scores(order, labelled=True):
        labels, prompts, texts = zip(*[(i, GROUPS[i][0], x) for i in order for x in GROUPS[i][1]], strict=True)
        found = scorer(prompts, texts, groups=labels if labelled else None)
        return [[x for label, x in zip(labels, found, strict=True) if label == i] for i in sorted(order)]

    alone = [scores([i])[0] for i in range(len(GROUPS))]
    assert scores([0, 1, 2, 3]) == scores([3, 1, 0, 2]) == scores([0, 2, 1, 3], labelled=False) == alone
    assert alone[0][0] != alone[0][1]


def test_distilbert_pads_a_group_little_and_scores_each_text_as_it_does_alone(tmp_path, monkeypatch):
    classifier = SCORERS["distilbert"](tmp_path, single_device())
    texts = ["x" * (7 * i % 15) for i in range(17)] + ["a" * 20, "b", "c", "d"]
    expected = [classifier([""], [x])[0] for x in texts]
    shapes, apply = [], classifier._model._apply
    monkeypatch.setattr(classifier._model, "_apply", lambda *x: shapes.append(x[1].shape) or apply(*x))
    np.testing.assert_allclose(classifier([""] * 21, texts, groups=[0] * 17 + [1] * 4), expected, atol=1e-5)
    assert shapes == [(16, 16), (1, 16), (4, 24)]
    with pytest.raises(UserError, match="one label for each of the 21 completions"):
        classifier([""] * 21, texts, groups=[0])
