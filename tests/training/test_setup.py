"""By default a sample that is scored has room for a worked answer, and a run that could not learn is refused."""

import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from tests import tiny
from tests.helpers import trainer_for, vowels
from tests.recipes.test_recipes import without_reports  # noqa: F401

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model with a long context."""
    return tiny.write_model(tmp_path_factory.mktemp("roomy"), "llama", max_position_embeddings=8192)


@pytest.mark.parametrize(
    ("recipe", "given", "lengths"),
    [
        ("grpo", {}, (1024, 2048)),
        ("grpo", {"max_length": 600}, (300, 600)),
        ("grpo", {"max_new_tokens": 3000}, (3000, 6000)),
        ("grpo", {"max_new_tokens": 8}, (8, 1024)),
        ("dpo", {}, (64, 1024)),
    ],
)
def test_training_leaves_room_for_an_answer(settings_for, roomy, recipe, given, lengths):
    settings = settings_for(model__path=roomy, max_new_tokens=None, reward__fn=vowels if recipe == "grpo" else None)
    config = trainer_for(recipe, settings | given).setup.config
    assert (config.max_new_tokens, config.max_length) == lengths


def test_so_does_an_evaluation_even_of_a_run_that_sampled_only_for_its_report(settings_for, roomy, llama, tmp_path):
    def length(**options):
        return jaxrl_lm.evaluate(["Hi"], stop_ids=[], **options).metrics["length"]["mean"]

    assert length(model=llama) == tiny.CONTEXT // 2
    jaxrl_lm.train("sft", tmp_path, settings_for(model__path=roomy, max_new_tokens=None, steps=1))
    assert length(run=tmp_path) == 1024


def test_a_warm_up_of_the_critic_must_leave_the_policy_a_step(settings_for):
    with pytest.raises(UserError, match="critic_warmup=50 covers all 50 steps"):
        trainer_for("vapo", settings_for(steps=50, reward__fn=vowels))
