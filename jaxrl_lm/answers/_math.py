"""Compares mathematical expressions with math-verify.

Its time limits need a main thread and cannot stop a long calculation in C, so it runs in a process of its own.
"""

import atexit
import contextlib
import functools
import importlib.util
import json
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_lm.answers._final import final_answers
from jaxrl_lm.answers._formulas import TEXT_COMMAND
from jaxrl_lm.answers._labels import read_label, unreadable
from jaxrl_lm.answers._numbers import as_number, is_unit
from jaxrl_lm.answers._text import Completion
from jaxrl_lm.errors import UserError

_SECONDS = 5  # For each of parsing the label, parsing the completion and comparing them.
_LOCK = threading.Lock()
_SENTENCE = re.compile(r"(?<![\\\w])(?:[A-Za-z]{2,}+,? ){4}")
_SERIALIZED = re.compile(r"""[{\[] ?["']""")  # A list or an object, written out as text.
_PERCENT = re.compile(r"%|\bpercent\b")
_LAST_WORDS = re.compile(
    rf"(?:(?<=[\d}})])|(?<=\\pi))(?:\\?[ ,]|~)*+(?:{TEXT_COMMAND}|(?<= )(?P<plain>[a-z ]{{2,}}+))(?:\^\{{?[23]\}}?)?$"
)
_WORD = re.compile(r"[a-z]{4,}")
_IN_A_BASE = re.compile(r"[\da-f]++_\{?(\d++)\}?")
_PLAIN_PI = re.compile(r"(?<![a-zA-Z\\])pi(?![a-zA-Z])")
_UNICODE_ROOT = re.compile(r"√(\d+|[a-z]|\([^()]*\))")
_UNICODE = str.maketrans({"π": r"\pi ", "∞": r"\infty ", "²": "^2", "³": "^3", "°": "", "\u2212": "-", "\u00d7": "*"})


def correct_math(
    completions: Sequence[Completion],
    answer: Sequence[Any],
    cut_off: Sequence[bool] | None = None,
    in_reasoning: Sequence[bool] | None = None,
    **_: Any,
) -> list[float | None]:
    r"""A reward function: 1 if a completion's `final_answer` equals the column `answer`, and otherwise 0.

    The column holds a number, LaTeX, or a solution that marks its answer, as with `\boxed`. None gives None, and any
    other label is an error. A completion that math-verify takes too long to compare gets 0.
    """
    if importlib.util.find_spec("math_verify") is None:
        raise UserError("math-verify is not installed. Add this extra with: pip install math-verify")
    return [
        None if label is None else float(_is_equal(expected_math(label), found))
        for found, label in zip(final_answers(completions, cut_off, in_reasoning), answer, strict=True)
    ]


def expected_math(label: Any) -> str:
    """The answer in a label. It never guesses which part of an unmarked solution that is."""
    expected = read_label(label)
    if _SERIALIZED.match(expected) or not re.search(r"[\w∞∅]", expected):
        raise unreadable(label, "is neither a number nor LaTeX")
    if _SENTENCE.search(re.sub(TEXT_COMMAND, "", expected)) and as_number(expected) is None:
        raise unreadable(label, r"is prose that marks no answer. Give the answer alone, or put it in \boxed{}")
    return expected


def _is_equal(expected: str, found: str | None) -> bool:
    if found is None:
        return False
    numbers = as_number(expected), as_number(found)
    are_equations = "=" in expected and "=" in found  # The lines x = 5 and y = 5 differ.
    if numbers[0] is not None and numbers[1] is not None and not are_equations:
        if numbers[0] == numbers[1]:
            return True
        may_be_rounded = "/" in numbers[0] + numbers[1]
        if not (may_be_rounded or _PERCENT.search(expected + " " + found)):
            return False
    texts = [" ".join(re.sub(TEXT_COMMAND, r" \g<words> ", x).split()) for x in (expected, found)]
    if texts[0] == texts[1]:
        return True
    if _differ_in_spelling(*map(str.lower, texts)):
        return False
    with _LOCK:
        return _verify(_as_latex(expected), _as_latex(found))


def _differ_in_spelling(first: str, second: str) -> bool:
    """math-verify takes a word for a product of letters, so that anagrams are equal, and ignores a number's base."""
    if _WORD.fullmatch(first) and _WORD.fullmatch(second):
        return first != second
    bases = [match[1] for x in (first, second) if (match := _IN_A_BASE.fullmatch(x))]
    return len(set(bases)) > 1


def _as_latex(answer: str) -> str:
    """An answer without its unit. math-verify's own rule takes the `t` of `2t` for one, and `or 5` in `4 or 5`."""
    number = None if "=" in answer else as_number(answer)
    if number is not None:
        return number + (r"\%" if _PERCENT.search(answer) else "")
    unit = _LAST_WORDS.search(answer)
    if unit and is_unit(unit["words"] or unit["plain"] or ""):
        answer = answer[: unit.start()]
    answer = _PLAIN_PI.sub("π", answer)
    return _UNICODE_ROOT.sub(r"\\sqrt{\1}", answer).translate(_UNICODE)


def _verify(expected: str, found: str) -> bool:
    if _worker().poll() is not None:
        _worker.cache_clear()
    worker, line = _worker(), ""
    assert worker.stdin and worker.stdout
    try:
        print(json.dumps([expected, found, _SECONDS]), file=worker.stdin, flush=True)
        line = worker.stdout.readline()
    finally:
        if not line:  # It ran out of time, or this call was interrupted and its reply would go to the next.
            _stop(worker)
    return json.loads(line) if line else False


@functools.cache
def _worker() -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", str(Path(__file__).with_name("_math_worker.py"))]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(_stop, worker)
    if not (worker.stdout and worker.stdout.readline()):
        raise UserError("math-verify could not be imported. Install it again with: pip install -U math-verify")
    return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
