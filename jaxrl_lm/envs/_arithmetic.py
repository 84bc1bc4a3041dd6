"""Generated arithmetic, and a calculator that does not run what it is given."""

import ast
import decimal
import itertools
import operator
import random
import re
import zlib
from fractions import Fraction
from typing import Any

from jaxrl_lm.answers import final_number
from jaxrl_lm.envs._tools import Tools
from jaxrl_lm.errors import UserError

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
        value = _value(ast.parse(expression, mode="eval").body, expression)
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError("this is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    if value.denominator == 1:
        return str(value.numerator)
    return f"{decimal.Context(prec=15).divide(value.numerator, value.denominator):f}"


def _value(node: ast.expr, text: str) -> Fraction:
    """In exact fractions, none of which may grow large."""
    match node:
        case ast.Constant(int() | float()):
            return Fraction(text[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, text))
        case ast.BinOp(left, op, right):
            a, b = _value(left, text), _value(right, text)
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
      digits: of each operand.
      operands: how many there are.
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
