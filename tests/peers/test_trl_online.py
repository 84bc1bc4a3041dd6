"""Our recipes against the installed TRL's GRPO and RLOO trainers, from rewards to the gradient of the embedding.

TRL scores fixed completions with one model and takes its loss with a slightly different one, so that clips matter.
"""

import json

import jax
import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm.config import resolve
from jaxrl_lm.training import build_method
from tests import tiny
from tests.helpers import distance, stage
from tests.peers.pair import QUIET, Pair, datasets, transformers, trl

PROMPTS, G, T = ["Two and two?", "Hi", "Count:"], 4, 8
_RNG = np.random.default_rng(0)
COMPLETIONS = [[*_RNG.integers(10, 200, n).tolist(), tiny.EOS] for n in _RNG.integers(0, T - 1, len(PROMPTS) * G)]
SCORES = [0.3, 1.5, -1.0, 0.0, 2.0, 2.0, 2.0, 2.0, 1.0, 0.0, 0.0, 0.0]
GAPS = _RNG.normal(0, 0.6, (len(PROMPTS), G, T)).astype(np.float32)  # Between the trainer and the sampler.

MDP, ADVANTAGES = "jaxrl_lm.mdp:", "jaxrl_lm.advantages:"
EPS = {"stages.advantage.eps": 1e-4}
TOKENS = EPS | {"loss.aggregate": MDP + "token_mean", "loss.beta": 0}
CORRECTED = TOKENS | stage("corrected", ADVANTAGES + "sampler_correction", "advantage", 10)
SELECTED = TOKENS | stage("selected", ADVANTAGES + "high_entropy", "advantage", 10, normalize=False)
VLLM = {"vllm_importance_sampling_clip_max": 2.0}
GRPO = {
    "grpo": ("grpo", EPS, {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False}),
    "beta": ("grpo", TOKENS | {"loss.beta": 0.5, "loss.weigh_by_ratio": True}, {"loss_type": "bnpo", "beta": 0.5}),
    "dr_grpo": ("dr_grpo", {}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "batch": ("lite_ppo", EPS, {"scale_rewards": "batch"}),
    "dapo": ("dapo", EPS | {"stages.overlong.fn": None}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "delta": ("grpo", TOKENS | {"loss.dual_clip": 1.25}, {"delta": 1.25}),
    "cispo": (
        "cispo",
        EPS | {"loss.clip_high": 0.2, "stages.overlong.fn": None},
        {"loss_type": "cispo", "epsilon_high": 1.2},
    ),
    "sequence": (
        "gspo",
        EPS,
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "entropy": (
        "grpo",
        SELECTED | {"loss.beta": 0.5, "loss.weigh_by_ratio": True},
        {"top_entropy_quantile": 0.2, "beta": 0.5},
    ),
    "entropy_coef": (
        "grpo",
        TOKENS | {"loss.plus.entropy.fn": "jaxrl_lm.losses:entropy_bonus", "loss.plus.entropy.weight": 0.3},
        {"entropy_coef": 0.3},
    ),
    "token_truncate": ("grpo", CORRECTED, VLLM | {"vllm_importance_sampling_mode": "token_truncate"}),
    "sequence_truncate": (
        "grpo",
        CORRECTED | {"stages.corrected.ratio": MDP + "episode_ratio"},
        VLLM | {"vllm_importance_sampling_mode": "sequence_truncate"},
    ),
}
CLIPPED_RLOO = {"loss.fn": "jaxrl_lm.losses:ppo", "loss.ratio": MDP + "episode_ratio"}
CLIPPED_RLOO |= {"loss.aggregate": MDP + "episode_sum", "loss.clip_low": 0.02, "loss.clip_high": 0.02}


class Policies(Pair):
    """Adds the policy after an update."""

    def __init__(self, folder):
        super().__init__(folder)
        params = self.model.params
        noise = np.random.default_rng(1).normal(size=params["unembedding"].shape).astype(np.float32)
        self.moved = params | {"unembedding": params["unembedding"] + 0.05 * noise}
        self.moved_path = jaxrl_lm.export(self.model.with_params(self.moved), folder / "moved")
        groups = [COMPLETIONS[i : i + G] for i in range(0, len(COMPLETIONS), G)]
        self.batch = self.model.pack(PROMPTS, groups, max_actions=T)
        self.read = jax.jit(lambda x: self.model.readouts(x, self.batch, ("logp", "entropy")))
        # From this TRL makes a reference of its own. It would apply the dropout, and we never do.
        config, changes = self.policy / "config.json", {"architectures": ["LlamaForCausalLM"], "attention_dropout": 0}
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    def our_result(self, recipe, settings, moved):
        method = build_method(resolve(jaxrl_lm.get_config(recipe), settings | {"model.path": "-", "data.path": "-"}))
        mask, old = np.asarray(self.batch.mask), self.read(self.model.params)["logp"]
        reward = np.zeros(mask.shape, np.float32)
        np.put_along_axis(reward, mask.sum(-1, keepdims=True) - 1, np.reshape(SCORES, (-1, G, 1)), -1)
        arrays = {"mask": mask, "reward": reward, "old_logp": old, "sampler_logp": old + GAPS}
        arrays |= {"ref_logp": self.read(self.ref_params)["logp"], "step": 0, "key": jax.random.key(0)}

        def loss(live):
            staged = method.run_stages(arrays | jax.lax.stop_gradient(live), {})[0]
            return method.loss_terms(staged | live)["loss"]

        live, backward = jax.vjp(self.read, self.moved if moved else self.model.params)
        value, slopes = jax.jit(jax.value_and_grad(loss))(live)
        return float(value), backward(slopes)[0]["embedding"], old + GAPS

    def their_result(self, kind, settings, moved, sampler_logp):
        import torch

        load = transformers.AutoModelForCausalLM.from_pretrained
        shared = {"num_generations": G, "per_device_train_batch_size": len(SCORES), "max_completion_length": T}
        trainer = getattr(trl, f"{kind}Trainer")(
            load(self.policy),
            reward_funcs=lambda **_: SCORES,
            args=getattr(trl, f"{kind}Config")(self.folder / "out", **QUIET, **shared, **settings, num_iterations=2),
            train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS}),
            processing_class=transformers.AutoTokenizer.from_pretrained(self.policy),
        )
        trainer.model.train()
        trainer.current_gradient_accumulation_steps = 1
        if trainer.ref_model is not None:
            trainer.ref_model.load_state_dict(load(self.ref).state_dict())
        trainer._generate_single_turn = lambda *_, **__: (COMPLETIONS, None, None) if kind == "GRPO" else COMPLETIONS
        inputs = trainer._generate_and_score_completions([{"prompt": x} for x in PROMPTS for _ in range(G)])
        if "vllm_importance_sampling_mode" in settings:  # The correction is applied only to vLLM's samples.
            reported = np.asarray(sampler_logp).reshape(-1, T)[:, : inputs["completion_ids"].shape[1]]
            trainer.use_vllm, inputs["sampling_per_token_logps"] = True, torch.tensor(reported)
        if moved:
            trainer.model.load_state_dict(load(self.moved_path).state_dict())
        value = trainer.compute_loss(trainer.model, inputs)
        value.backward()
        clipped = [
            x[0] for name, x in trainer._metrics["train"].items() if name.endswith(("region_mean", "clip_ratio"))
        ]
        assert (0 < clipped[0] < 1) == moved
        return value.item(), trainer.model.get_input_embeddings().weight.grad.numpy()


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    return Policies(tmp_path_factory.mktemp("trl"))


@pytest.mark.slow
@pytest.mark.parametrize("name", GRPO)
def test_the_grpo_trainer(policies, name):
    recipe, settings, theirs = GRPO[name]
    value, gradient, sampler_logp = policies.our_result(recipe, settings, moved=True)
    their_value, their_gradient = policies.their_result("GRPO", theirs, True, sampler_logp)
    assert value == pytest.approx(their_value, rel=1e-5, abs=1e-6)
    assert distance(gradient, their_gradient) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("moved", [False, True])
def test_the_rloo_trainer(policies, moved):
    """Its value is not ours, since it has one term for each episode."""
    gradient = policies.our_result("rloo", {"stages.kl.beta": 0.5} | (CLIPPED_RLOO if moved else {}), moved)[1]
    assert distance(gradient, policies.their_result("RLOO", {"beta": 0.5, "epsilon": 0.02}, moved, None)[1]) < 1e-5
