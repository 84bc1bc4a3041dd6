"""With LoRA, a recipe of each kind of role, source and task trains, resumes exactly and exports what it trained."""

import shutil

import numpy as np
import pytest

import jaxrl_lm
from jaxrl_lm import search
from jaxrl_lm.judges._models import load_frozen
from jaxrl_lm.models import locate_model, read_classifier_head
from jaxrl_lm.models._heads import as_value_head
from jaxrl_lm.recipes import recipe_names
from tests import tiny
from tests.helpers import assert_resumed_with_the_same_metrics, flat, trainer_for, vowels
from tests.recipes.test_every_recipe import settings_of
from tests.recipes.test_recipes import TEACHERS, without_reports  # noqa: F401

RECIPES = ["kto", "ppo", "ilql", "oreo", "accelerated_po", "cream", "nash_md", "a_star_po", TEACHERS[0], "archer"]
RECIPES += ["reward_model", "process_reward_model", "preference_model"]


def load_classifier(path):
    """As a judge loads it, with its one score as a value head."""
    model = load_frozen(path, None)
    config = model.decoder.config
    head = as_value_head(*read_classifier_head(locate_model(path), config))
    return model.with_params(model.params | {"heads": {"value": head}})


@pytest.mark.verify
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_with_adapters(llama, critic, tmp_path, recipe, one_device):
    models = dict.fromkeys(("teacher", "swapped", "success_critic", "vas"), critic) | {"start": llama}
    settings = settings_of(recipe, models) | {"lora.rank": 2, "steps": 4, "checkpoint_every": 2, "batch_size": 4}
    settings |= {"roles.previous.copy_every": 3} if "roles.previous.copy_every" in settings else {}
    settings |= {"critic_warmup": 1} if recipe == "archer" else {}
    settings |= {"eval.path": settings["eval.path"][:4]} if "eval.path" in settings else {}
    if settings.get("reward.fn"):
        settings["reward.fn"] = lambda completion_ids: [sum(x) % 5 / 4 for x in completion_ids]
    run = jaxrl_lm.train(recipe, tmp_path, settings)
    trained = {"policy": run.model} | run.roles
    for role, model in trained.items():
        assert model.params["layers"]["up"]["lora_b"].any() == ((recipe, role) != ("ilql", "policy"))
        np.testing.assert_array_equal(
            model.params["layers"]["up"]["kernel"][1].T,
            tiny.read_weights(settings["model.path"])["model.layers.1.mlp.up_proj.weight"],
        )
        folder = tmp_path if role == "policy" else tmp_path / "roles" / role
        saved = [folder / "model" if role == "policy" else folder, folder / "adapter"]
        names = ["value"] if model.decoder.config.classifier else ["logp", *model.params.get("heads", ())]
        batch = model.pack([[5, 6]], [[[7, 8, 9]]])
        loaded = [load_classifier(x) if model.decoder.config.classifier else jaxrl_lm.load_model(x) for x in saved]
        assert loaded[0].decoder.config.scoring == loaded[1].decoder.config.scoring
        for other in loaded:
            actual, expected = (flat(x.readouts(x.params, batch, names)) for x in (other, model))
            np.testing.assert_allclose(actual, expected, atol=1e-5)

    shutil.rmtree(tmp_path / "checkpoints/4")
    resumed = jaxrl_lm.train(recipe, tmp_path, settings)
    assert_resumed_with_the_same_metrics(resumed.metrics, run.metrics)
    for role, model in ({"policy": resumed.model} | resumed.roles).items():
        np.testing.assert_array_equal(flat(model.params), flat(trained[role].params))


@pytest.mark.verify
def test_a_run_with_adapters_resumes_on_another_mesh(settings_for, tmp_path):
    settings = settings_for(lora__rank=2, checkpoint_every=1, optimizer__fn="optax:sgd", optimizer__learning_rate=1.0)
    unbroken = jaxrl_lm.train("dpo", tmp_path, settings | {"mesh.tensor": 2})
    shutil.rmtree(tmp_path / "checkpoints/2")
    resumed = jaxrl_lm.train("dpo", tmp_path, settings | {"mesh.data": 4, "model.remat": True})
    np.testing.assert_allclose(flat(resumed.model.params), flat(unbroken.model.params), atol=1e-5)


@pytest.mark.verify
def test_every_recipe_is_built_on_one_base(llama, tmp_path, one_device):
    critic = tiny.write_critic(tmp_path)
    models = dict.fromkeys(("teacher", "swapped", "success_critic", "vas"), critic) | {"start": llama}
    for recipe in sorted(set(recipe_names()) - {"sentiment"}):
        trainer = trainer_for(recipe, settings_of(recipe, models) | {"lora.rank": 2, "batch_size": 4})
        state, roles = trainer.abstract_state, trainer.setup.roles
        kernels = {id(x["layers"]["up"]["kernel"]) for x in state.params.values()}
        assert len(kernels) == len({str(role.path) for role in roles.values()}), recipe
        assert all("embedding" not in x for x in trainer.without_bases(state).params.values()), recipe


@pytest.mark.verify
def test_a_search_on_adapters_finds_what_it_finds_on_the_merged_models(settings_for, tmp_path, one_device):
    changes = {"reward__fn": vowels, "group_size": 2, "optimizer__learning_rate": 0.05, "lora__rank": 2}
    grpo, vas = (jaxrl_lm.train(name, tmp_path / name, settings_for(**changes)) for name in ("grpo", "vas"))
    held, merged = (grpo.model, vas.roles["critic"]), (tmp_path / "grpo/model", tmp_path / "vas/roles/critic")
    for how in ({"search": search.ValueBeam()}, {"guide": search.VAS(eta=8, top_k=4)}):
        [ours], [expected] = (
            jaxrl_lm.generate(["Hi"], model, critic=critic, max_new_tokens=5, **how) for model, critic in (held, merged)
        )
        assert ours["token_ids"] == expected["token_ids"]
        np.testing.assert_allclose(ours["logp"], expected["logp"], atol=1e-4)
