import numpy as np
import pytest

from jaxrl_lm.envs import Maze
from tests.helpers import trainer_for
from tests.runtime.test_history import conversation

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.mark.slow
def test_a_step_is_the_same_when_an_episodes_paths_lie_in_several_microbatches(settings_for, critic):
    """The episodes are cut off, and the values that they bootstrap from have paths of their own."""
    logs = [conversation(seed, 5)[:-1] for seed in range(2)]
    rows = [{"prompt": x[:1], "completion": x[1:], "turn_rewards": [1, -2, 0, 3], "terminated": False} for x in logs]
    settings = settings_for(data__path=rows, model__path=str(critic), batch_size=2, history=1, loss__bootstrap=True)

    def first_step(**changes):
        trainer = trainer_for("ilql", settings | changes)
        return trainer.step(trainer.first_state())[1]

    whole, split = (first_step(**{"microbatch.rows": count, "microbatch.length": 56}) for count in (8, 1))
    assert whole["microbatches"] == 1 and split["microbatches"] > 2
    for name in ("loss", "critic_grad_norm"):
        assert split[name] == pytest.approx(whole[name], rel=1e-5)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("refuel", {}),
        ("archer", {"selection__replay__fn": "jaxrl_lm.selection:most_recent", "loss__bootstrap": True, "steps": 21}),
    ],
)
def test_methods_with_episodes_of_their_own_kind_train_in_the_maze(settings_for, recipe, changes):
    class Rewarded(Maze):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(sum(action.encode()) % 5), *rest

    maze = {"data__path": None, "env__fn": Rewarded, "env__observe": "nothing", "env__max_turns": 3, "env__problems": 2}
    sizes = {"batch_size": 2, "max_new_tokens": 2, "max_length": 40, "history": 1}
    trainer = trainer_for(recipe, settings_for(**maze, **sizes, **changes))
    state, first = trainer.step(trainer.first_state())
    _, second = trainer.step(state)
    assert first["updates"] == second["updates"] == 1
    assert np.isfinite(second["loss"]) and second["grad_norm"] > 0
    assert (second["tokens"] > 1.1 * first["tokens"]) == (recipe == "archer"), "the second step replays the first"
