import collections
import random

import numpy as np
import pytest

from jaxrl_lm import UserError
from jaxrl_lm.envs import Maze, Wordle
from jaxrl_lm.envs._games import WORDS, marks

ACTIONS = ["move left", "move right", "move up", "move down"]
OPEN = {(1, c) for c in range(1, 12) if c != 6} | {(r, c) for r in (2, 3, 4) for c in (3, 9)}
OPEN |= {(5, c) for c in range(3, 10)} | {(6, 6), (7, 6)}


def play(env, actions, **options):
    first, _ = env.reset(seed=0, options=options)
    return first, [env.step(action) for action in actions]


def best_return(start):
    """Breadth-first search that knows the maze only by playing it."""
    queue, seen = collections.deque([[]]), set()
    while True:
        known = queue.popleft()
        for action in ACTIONS:
            steps = play(Maze(), [*known, action], start=start)[1]
            if steps[-1][2]:
                return sum(step[1] for step in steps)
            if steps[-1][0] not in seen:
                seen.add(steps[-1][0])
                queue.append([*known, action])


def test_the_optimal_mean_return_of_the_maze_is_the_published_one():
    assert len(OPEN) == 25
    assert sum(map(best_return, OPEN)) == -171


def test_the_seed_draws_each_start_equally_often():
    counts = collections.Counter(Maze().reset(seed=seed)[0] for seed in range(2500))
    assert counts.keys() == {play(Maze(), [], start=start)[0] for start in OPEN}
    assert min(counts.values()) > 65 and max(counts.values()) < 135
    assert Maze().reset(seed=7) == Maze().reset(seed=7)


def test_a_wall_costs_one_and_nonsense_four_and_neither_moves():
    first, steps = play(Maze(), ["move up", "go right", "", "move right\n"], start=[1, 1])
    assert first == "Goal: 8,6. Position: 1,1. Walls: left, up, down."
    assert [step[:4] for step in steps[:3]] == [(first, reward, False, False) for reward in (-1, -4, -4)]
    assert steps[3][:2] == ("Goal: 8,6. Position: 1,2. Walls: up, down.", -1)


def test_after_a_hundred_moves_even_a_winning_one_fails():
    _, failed = play(Maze(), ["move left"] * 100 + ["move down"], start=[7, 6])
    assert [step[2] for step in failed] == [False] * 100 + [True]
    assert sum(step[1] for step in failed) == -101 and not failed[-1][4]["solved"]
    assert play(Maze(), ["move left"] * 99 + ["move down"], start=[7, 6])[1][-1][1:] == (
        0,
        True,
        False,
        {"solved": True},
    )


def test_the_partially_observed_maze_hides_the_position():
    assert {play(Maze(observe="walls"), [], start=x)[0] for x in [(2, 3), (7, 6)]} == {"Goal: 8,6. Walls: left, right."}
    assert len({play(Maze(observe="nothing"), [], start=start)[0] for start in OPEN}) == 1


def test_wordle_marks_repeated_letters_without_counting_them_off():
    _, steps = play(Wordle(), ["s p e e d", "a b o v e", "ABIDE\n"], secret="abide")
    assert [step[:3] for step in steps] == [("b b y y y", -1, False), ("g g b b g", -1, False), ("g g g g g", 0, True)]


def test_an_invalid_guess_uses_a_turn_and_gets_no_marks():
    _, steps = play(Wordle(invalid_reward=-10), ["z z z z z", "a b", "", *["speed"] * 3], secret="abide")
    assert [step[:2] for step in steps] == [("", -10)] * 3 + [("b b y y y", -1)] * 3
    assert [step[2] for step in steps] == [False] * 5 + [True]


def test_the_benchmarks_data_policy_scores_about_as_it_does_on_the_benchmarks_words():
    def game(seed):
        env, rng, fitting, total, ended = Wordle(), random.Random(f"player {seed}"), WORDS, 0, False
        env.reset(seed=seed)
        while not ended:
            guess = rng.choice(WORDS if rng.random() < 0.66 else fitting)
            answer, reward, ended, _, _ = env.step(" ".join(guess))
            fitting, total = [word for word in fitting if marks(guess, word) == answer], total + reward
        return total

    returns = [game(seed) for seed in range(1000)]
    assert len(set(WORDS)) == len(WORDS) >= 400 and min(returns) == -6 and max(returns) <= 0
    assert np.mean(returns) == pytest.approx(-4.12, abs=0.2)  # Three standard errors.


def test_a_file_replaces_the_word_list(tmp_path):
    (tmp_path / "words.txt").write_text("\ufeffGrüße\r\n\r\ngrüße\n", encoding="utf-8")
    _, steps = play(Wordle(words=tmp_path / "words.txt"), ["abide", "g r ü ß e"])
    assert [step[:2] for step in steps] == [("", -1), ("g g g g g", 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"abide\nsix666\n", "words.txt, line 2: 'six666'"), (b"\n", "no words"), (b"\xff", "UTF-8"), (None, "No such")],
)
def test_a_bad_word_list_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Wordle(words=tmp_path / "words.txt")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Maze(observe="all"), "position, walls or nothing"),
        (lambda: Maze(max_moves=0), "max_moves"),
        (lambda: play(Maze(), [], start=[8, 6]), "other than the goal"),
        (lambda: play(Maze(), [], start="1,1"), "row, column"),
        (lambda: Wordle(words=["abide"]), "text file"),
        (lambda: Wordle(invalid_reward="low"), "a number"),
        (lambda: play(Wordle(), [], secret="zzzzz"), "not in Wordle's word list"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()
