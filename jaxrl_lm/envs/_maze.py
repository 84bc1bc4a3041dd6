"""The double-T maze of LMRL-Gym (Abdulhai et al., 2023, arXiv:2311.18232)."""

import random
from collections.abc import Mapping
from typing import Any, Literal

from jaxrl_lm.errors import UserError

_LAYOUT = (
    "#############",
    "#.....#.....#",
    "###.#####.###",
    "###.#####.###",
    "###.#####.###",
    "###.......###",
    "######.######",
    "######.######",
    "######.######",
    "#############",
)
CELLS = frozenset((row, column) for row, line in enumerate(_LAYOUT) for column, x in enumerate(line) if x == ".")
GOAL = (8, 6)
STARTS = tuple(sorted(CELLS - {GOAL}))
MOVES = {"move left": (0, -1), "move right": (0, 1), "move up": (-1, 0), "move down": (1, 0)}


def moved(cell: tuple[int, int], action: str) -> tuple[int, int]:
    """Where an action leads. A wall, or a text that is no move, leaves the player in place."""
    rows, columns = MOVES.get(action, (0, 0))
    target = cell[0] + rows, cell[1] + columns
    return target if target in CELLS else cell


class Maze:
    """Reach row 8, column 6 with `move left`, `move right`, `move up` and `move down`.

    The move that reaches the goal earns 0, any other move -1, and any other text -4. After `max_moves` actions, the
    next one ends the episode with -1. The start is `options["start"]`, as `[row, column]`, or else drawn by the seed.

    Args:
      observe: `position` shows the goal, the position and the adjacent walls. `walls` leaves out the position, and
        `nothing` all three.
      max_moves: see above.

    >>> maze = Maze()
    >>> maze.reset(seed=0, options={"start": [7, 6]})[0]
    'Goal: 8,6. Position: 7,6. Walls: left, right.'
    >>> maze.step("move down")[1:3]
    (0.0, True)
    """

    def __init__(self, *, observe: Literal["position", "walls", "nothing"] = "position", max_moves: int = 100) -> None:
        if observe not in ("position", "walls", "nothing"):
            raise UserError(f"The maze's observe must be position, walls or nothing, not {observe!r}.")
        if not isinstance(max_moves, int) or isinstance(max_moves, bool) or max_moves < 1:
            raise UserError(f"The maze's max_moves must be a whole number of at least 1, not {max_moves!r}.")
        self._observe, self._max_moves = observe, max_moves

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        start = (options or {}).get("start")
        if start is not None and not (isinstance(start, list | tuple) and tuple(start) in STARTS):
            raise UserError(f"start must be the [row, column] of an open cell other than the goal, not {start!r}.")
        self._cell = random.Random(seed).choice(STARTS) if start is None else (int(start[0]), int(start[1]))
        self._moves = 0
        return self._observation(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        action, self._moves = action.strip(), self._moves + 1
        if self._moves > self._max_moves:
            return "Out of moves.", -1.0, True, False, {"solved": False}
        self._cell = moved(self._cell, action)
        if self._cell == GOAL:
            return "Solved.", 0.0, True, False, {"solved": True}
        return self._observation(), -1.0 if action in MOVES else -4.0, False, False, {"solved": False}

    def _observation(self) -> str:
        if self._observe == "nothing":
            return "Your move."
        walls = ", ".join(x.removeprefix("move ") for x in MOVES if moved(self._cell, x) == self._cell)
        position = f" Position: {self._cell[0]},{self._cell[1]}." if self._observe == "position" else ""
        return f"Goal: {GOAL[0]},{GOAL[1]}.{position} Walls: {walls}."
