"""Our preference losses against the installed TRL's trainers, each on its own copy of one tiny model."""

import inspect

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import losses, vocabulary
from tests import tiny
from tests.helpers import SMOLLM2, distance, roll_out, trainer_for
from tests.peers.pair import BETA, PAIRS, QUIET, Pair, datasets, trl

LABELLED = [
    {"prompt": x["prompt"], "completion": x["rejected" if i % 3 else "chosen"], "label": not i % 3}
    for i, x in enumerate(PAIRS)
]
SMOOTH = {"label_smoothing": 0.2}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("trl"))


def assert_agree(ours, trainer, less=lambda model: 0):
    value = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader()))) - less(trainer.model)
    value.backward()
    assert float(ours[0]) == pytest.approx(value.item(), rel=1e-5)
    assert distance(ours[1], trainer.model.get_input_embeddings().weight.grad.numpy()) < 1e-5


def bound(name, **options):
    loss = getattr(losses, name)
    return jax.tree_util.Partial(
        loss, **({"beta": BETA} if "beta" in inspect.signature(loss).parameters else {}) | options
    )


DPO = [
    ("dpo", {}, {"loss_type": "sigmoid"}),
    ("dpo", {"length_normalize": True}, {"loss_type": "sigmoid_norm"}),
    ("ipo", {"length_normalize": True}, {"loss_type": "ipo"}),
    ("rso", {}, {"loss_type": "hinge"}),
    ("robust_dpo", SMOOTH, {"loss_type": "robust", **SMOOTH}),
    ("chosen_sft", {}, {"loss_type": "sft"}),
    *((name, SMOOTH, {"loss_type": name, **SMOOTH}) for name in ("exo_pair", "udpo", "aot", "aot_unpaired")),
    *((x, {}, {"loss_type": x}) for x in ("nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")),
    ("discopop", {"tau": 0.2}, {"loss_type": "discopop", "discopop_tau": 0.2}),
    ("ld_dpo", {"alpha": 0.3}, {"ld_alpha": 0.3}),
    ("js_dpo", {}, {"f_divergence_type": "js_divergence"}),
    ("alpha_dpo", {"alpha": 1}, {"f_divergence_type": "forward_kl"}),
    (
        "alpha_dpo",
        {"alpha": 0.4, "convention": "trl"},
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.4},
    ),
    ("wpo", {"cap": False}, {"use_weighting": True}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options", "theirs"), DPO, ids=[x[0] for x in DPO])
def test_the_dpo_trainer(pair, name, options, theirs):
    collision = np.zeros(pair.batch.mask.shape, np.float32)
    for b, g in np.ndindex(len(PAIRS), 2) if name == "wpo" else ():
        prompt = pair.model.tokenizer.encode_prompt(PAIRS[b]["prompt"])
        tokens = pair.model.tokenizer.encode_response(PAIRS[b]["prompt"], PAIRS[b][("chosen", "rejected")[g]])[0]
        logits = tiny.logits(tiny.read_weights(pair.policy), [*prompt, *tokens])[len(prompt) - 1 : -1]
        collision[b, g, : len(tokens)] = vocabulary.collision_entropy(logits)
    ours = pair.ours(bound(name, **options), collision_entropy=collision)
    assert_agree(ours, pair.trainer(trl.DPOTrainer, trl.DPOConfig, PAIRS, **theirs))


def cpo_hinge(logp, mask):
    return BETA * losses.slic(logp, mask, margin=1 / BETA, sft_weight=0) + losses.chosen_sft(logp, mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "theirs"),
    [
        (bound("cpo", sft_weight=0.5, **SMOOTH), {"cpo_alpha": 0.5, **SMOOTH}),
        (bound("simpo", margin=0.4, **SMOOTH), {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 0.4, **SMOOTH}),
        (bound("alphapo", margin=0.4, alpha=0.2), {"loss_type": "alphapo", "simpo_gamma": 0.4, "alpha": 0.2}),
        (bound("cpo_ipo"), {"loss_type": "ipo"}),
        (cpo_hinge, {"loss_type": "hinge"}),
    ],
)
def test_the_cpo_trainer(pair, loss, theirs):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    assert_agree(pair.ours(loss), pair.trainer(CPOTrainer, CPOConfig, PAIRS, with_ref=False, **theirs))


@pytest.mark.slow
def test_the_orpo_trainer_differs_only_by_its_likelihood_of_the_prompt(pair):
    import torch
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    def their_likelihood(model):
        encode = pair.model.tokenizer
        rows = [
            [*encode.encode_prompt(x["prompt"]), *encode.encode_response(x["prompt"], x["chosen"])[0]] for x in PAIRS
        ]
        return sum(model(x, labels=x).loss * (x.numel() - 1) for x in (torch.tensor([row]) for row in rows)) / sum(
            len(row) - 1 for row in rows
        )

    ours = pair.ours(lambda logp, mask: losses.orpo(logp, mask, lam=9) - losses.chosen_sft(logp, mask))
    assert_agree(ours, pair.trainer(ORPOTrainer, ORPOConfig, PAIRS, with_ref=False, beta=9), their_likelihood)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kto", "apo_zero_unpaired"])
def test_the_kto_trainer(pair, settings_for, one_device, name):
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.75}
    theirs = pair.trainer(trl.KTOTrainer, trl.KTOConfig, LABELLED, loss_type=name, **weights)
    rows = theirs.train_dataset.select_columns(list(LABELLED[0])).to_list()  # It has shuffled them.
    setup = trainer_for(name, settings_for(data__path=rows, batch_size=len(rows))).setup
    rollout = roll_out(setup, setup.data.train)
    batch = pair.model.pack(
        [x.prompt for x in rollout.groups], [[e.tokens for e in x.trajectories] for x in rollout.groups]
    )
    arrays = {"kind": rollout.arrays.get("kind"), "data_label": np.array([x["label"] for x in rows], np.float32)}
    ours = pair.ours(bound(name, **weights), batch, **arrays)
    assert_agree(ours, theirs)
    assert (theirs._metrics["eval"]["kl"][0] > 0) == (name == "kto"), "the baseline is in play"


@pytest.mark.verify
@pytest.mark.full_size
def test_ten_dpo_steps_on_a_real_model_track_trl(tmp_path, one_device):
    settings = {"model.path": SMOLLM2, "data.path": PAIRS, "data.shuffle": False, "steps": 10, "batch_size": 2}
    settings |= {"compute_dtype": "float32", "optimizer.learning_rate": 5e-6, "eval.samples": 0}
    ours = [x["loss"] for x in jaxrl_lm.train("dpo", tmp_path / "ours", settings).metrics]
    config = trl.DPOConfig(
        tmp_path / "theirs",
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=2,
        max_steps=10,
        learning_rate=5e-6,
        lr_scheduler_type="constant",
        logging_steps=1,
        **QUIET,
    )
    trainer = trl.DPOTrainer(SMOLLM2, args=config, train_dataset=datasets.Dataset.from_list(PAIRS))
    trainer.train()
    theirs = [x["loss"] for x in trainer.state.log_history if "loss" in x]
    print(f"\nThe loss fell to {ours[-1]:.3f}, within {np.abs(np.subtract(ours, theirs)).max():.1e} of TRL's.")
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert ours[-1] < 0.6
