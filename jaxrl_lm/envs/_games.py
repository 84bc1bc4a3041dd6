"""The built-in games: a maze, Wordle, and arithmetic with a calculator.

The maze and the rules of Wordle are those of LMRL-Gym (Abdulhai et al., 2023, arXiv:2311.18232).
"""

import ast
import decimal
import functools
import itertools
import operator
import os
import random
import re
import zlib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from jaxrl_lm.answers import final_number
from jaxrl_lm.envs._tools import Tools
from jaxrl_lm.errors import UserError, summarize

_MAZE = (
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
CELLS = frozenset((row, column) for row, line in enumerate(_MAZE) for column, x in enumerate(line) if x == ".")
GOAL = (8, 6)
STARTS = tuple(sorted(CELLS - {GOAL}))
MOVES = {"move left": (0, -1), "move right": (0, 1), "move up": (-1, 0), "move down": (1, 0)}

# Common English words, chosen by a model.
_WORD_LIST = """
abide about above actor adult after again agent agree alarm album alive alone amber angle ankle apple apron arrow attic
bacon badge baker basin beach beard begin bench berry birch black blade blank blaze blend block bloom board bonus brain
brave bread brick bring broom brown brush build cabin cable camel candy canoe cargo carry catch chain chair chalk charm
chase cheap check chess chest chief child choir cider claim class clean clerk cliff climb clock cloth cloud coach coast
coral count cover crane cream crown crumb curve daily dairy dance delay depth diary ditch dizzy dough dozen draft dream
dress drift drink drive eager eagle early earth eight elbow empty enjoy equal event exact extra fable faint fancy feast
fence ferry fever field final flame flash fleet float flock floor flour flute focus forge frame fresh frost fruit gauge
ghost giant glass globe glove goose grace grain grape grass great green group guard guest guide habit happy harsh hatch
hazel heart heavy hedge hinge hobby honey horse hotel house human ideal image index inlet irony ivory jelly jewel joint
judge juice kayak kneel knife knock koala label large laugh layer learn lemon level light lilac linen local lodge lucky
lunar lunch magic major mango maple march marsh match medal melon metal minor model money month motor mount mouse mouth
music naval nerve never night noble noise north novel nurse oasis ocean offer olive onion opera orbit order organ otter
outer owner paint panel paper party patch peace peach pearl pedal phone piano piece pilot pitch place plain plant plate
point porch pound power press price pride prize proof proud pulse quart queen quick quiet quilt quote radio raise ranch
range rapid raven reach ready relay reply ridge right river roast robin rough round route royal rural salad sauce scale
scarf scene score sense seven shade shape share sharp sheep shelf shell shine shirt shore short sight skill skirt slate
sleep slice slope small smile smoke snail snake solid sound south space spark speak speed spice spoon sport stage stair
stamp stand steam stone storm story stove straw sugar sweet swing table taste teach thank theme thick thing thorn three
thumb tiger title toast today tooth torch total touch towel tower trace track trade trail train treat trunk trust truth
tulip twist uncle under union until upper urban usual valid value vault verse video visit vital vivid voice vowel wagon
waist watch water weave whale wheat wheel white whole width windy woman world worth wrist write yacht yeast yield young
youth zebra
"""
WORDS = tuple(_WORD_LIST.split())
_GUESSES = 6
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_MAX_CHARACTERS, _MAX_BITS = 200, 2048
_HELD_OUT_EVERY = 8


def moved(cell: tuple[int, int], action: str) -> tuple[int, int]:
    """Returns the cell to which an action leads. A wall, or a text that is no move, leaves the player in place."""
    rows, columns = MOVES.get(action, (0, 0))
    target = cell[0] + rows, cell[1] + columns
    return target if target in CELLS else cell


class Maze:
    """A double-T maze. Reach row 8, column 6 with `move left`, `move right`, `move up` and `move down`.

    The move that reaches the goal earns 0, any other move -1, and any other text -4. After `max_moves` actions, the
    next one ends the episode with -1. The start is `options["start"]`, as `[row, column]`, or else drawn by the seed.

    Args:
      observe: `position` shows the goal, the position and the adjacent walls. `walls` leaves out the position, and
        `nothing` all three.
      max_moves: how many actions the player has.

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
        action = action.strip()
        self._moves += 1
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


def marks(guess: str, secret: str) -> str:
    """Marks each letter of a guess: `g` in its place, `y` anywhere else in the secret, and `b` otherwise."""
    return " ".join("g" if x == y else "y" if x in secret else "b" for x, y in zip(guess, secret, strict=True))


class Wordle:
    """Find a five-letter word in six guesses, each written like `a b i d e`. Spaces and case do not matter.

    The right guess earns 0, and a wrong one -1. Repeated letters are not counted off as they are in the newspaper's
    game. A guess outside the word list uses a turn and gets an empty answer. The secret is `options["secret"]`, or else
    drawn by the seed.

    Args:
      words: a text file with one word on each line, in place of the built-in list.
      invalid_reward: what a guess outside the list earns.

    >>> game = Wordle()
    >>> _ = game.reset(seed=0, options={"secret": "abide"})
    >>> game.step("s p e e d")[:3]
    ('b b y y y', -1.0, False)
    """

    def __init__(self, *, words: str | os.PathLike[str] | None = None, invalid_reward: float = -1.0) -> None:
        if isinstance(invalid_reward, bool) or not isinstance(invalid_reward, int | float):
            raise UserError(f"Wordle's invalid_reward must be a number, not {invalid_reward!r}.")
        self._words, self._invalid_reward = WORDS if words is None else _read_words(words), float(invalid_reward)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        secret = (options or {}).get("secret")
        if secret is not None and secret not in self._words:
            raise UserError(f"The secret {secret!r} is not in Wordle's word list. Add it, or give it in lower case.")
        self._secret, self._guesses = secret or random.Random(seed).choice(self._words), 0
        return "Guess the five-letter word.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        guess = "".join(action.split()).lower()
        self._guesses += 1
        valid, solved = guess in self._words, guess == self._secret
        reward = 0.0 if solved else -1.0 if valid else self._invalid_reward
        ended = solved or self._guesses >= _GUESSES
        return marks(guess, self._secret) if valid else "", reward, ended, False, {"solved": solved}


def _read_words(path: str | os.PathLike[str]) -> tuple[str, ...]:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"Wordle's words must name a text file with one word on each line, not {type(path).__name__}.")
    try:
        return _parse_words(os.fspath(path), Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise UserError(f"Wordle's word list {path} cannot be read as UTF-8 text ({summarize(error)}).") from error


@functools.lru_cache(1)  # Every episode makes its own game.
def _parse_words(name: str, text: str) -> tuple[str, ...]:
    words = {number: line.strip().lower() for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    for number, word in words.items():
        if not re.fullmatch(r"[^\W\d_]{5}", word):
            raise UserError(
                f"{name}, line {number}: {word[:40]!r} is not a word of five letters. Give one on each line."
            )
    if not words:
        raise UserError(f"{name} holds no words. Give one word of five letters on each line.")
    return tuple(dict.fromkeys(words.values()))


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as 12*(3+4).
    """
    expression = " ".join(expression.split())
    if len(expression) > _MAX_CHARACTERS or not re.fullmatch(r"[0-9.+\-*/%() ]+", expression):
        raise ValueError(f"give up to {_MAX_CHARACTERS} characters of numbers, + - * / // % ** and brackets")
    expression = re.sub(r"(?<![0-9.])0+(?=[0-9])", "", expression)  # Python's grammar has no leading zeros.
    try:
        value = _evaluate(ast.parse(expression, mode="eval").body, expression)
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError("this is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    if value.denominator == 1:
        return str(value.numerator)
    return f"{decimal.Context(prec=15).divide(value.numerator, value.denominator):f}"


def _evaluate(node: ast.expr, text: str) -> Fraction:
    """Evaluates a syntax tree in exact fractions, none of which may grow large."""
    match node:
        case ast.Constant(int() | float()):
            return Fraction(text[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_evaluate(operand, text))
        case ast.BinOp(left, op, right):
            a, b = _evaluate(left, text), _evaluate(right, text)
            if isinstance(op, ast.Pow) and b.denominator > 1:
                raise ValueError("an exponent must be a whole number")
            if (_bits(a) * abs(b) if isinstance(op, ast.Pow) else _bits(a) + _bits(b)) > _MAX_BITS:
                raise ValueError("the numbers are too large")
            return Fraction(_OPERATORS[type(op)](a, b))
    raise SyntaxError


def _bits(x: Fraction) -> int:
    return max(x.numerator.bit_length(), x.denominator.bit_length())


class Arithmetic(Tools):
    """Asks for the value of an expression such as 472*915. The reward is 1 if the final answer is right.

    One expression in eight, by its checksum, is asked only in evaluations, and these ask no other.

    Args:
      digits: how many digits each operand has.
      operands: how many operands an expression has.
      operators: some of `+-*`, to choose from.
      tool: whether the model has the calculator.
    """

    def __init__(self, *, digits: int = 3, operands: int = 2, operators: str = "+-*", tool: bool = True) -> None:
        super().__init__([calculator] if tool else [])
        if not (type(digits) is type(operands) is int and 1 <= digits <= 18 and 2 <= operands <= 10):
            raise UserError(f"digits must be from 1 to 18 and operands from 2 to 10, not {digits} and {operands}.")
        if not (isinstance(operators, str) and operators and set(operators) <= set("+-*")):
            raise UserError(f"operators must be some of +-*, not {operators!r}.")
        self._digits, self._operands, self._operators = digits, operands, operators

    def question(self, seed: int, options: dict[str, Any]) -> str:
        rng = random.Random(seed)

        def draw() -> str:
            numbers = (rng.randrange(10 ** (self._digits - 1), 10**self._digits) for _ in range(self._operands))
            return "".join(f"{rng.choice(self._operators)}{x}" for x in numbers)[1:]

        drawn = (draw() for _ in itertools.count())
        held_out = bool(options.get("held_out"))
        expression = next(x for x in drawn if (zlib.crc32(x.encode()) % _HELD_OUT_EVERY == 0) == held_out)
        self._solution = calculator(expression)
        return f"What is {expression}?"

    def grade(self, answer: str) -> float:
        return float(final_number(answer) == self._solution)
