"""The process behind `correct_math`. For each line of JSON with two answers, it prints whether they are equal."""

import dataclasses
import faulthandler
import json
import logging
import os
import signal
import sys
from typing import Any

_ROUNDING = 2e-5  # The relative error that a decimal may have, as 0.033333 has for 1/30.


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The parent handles these, and ends this process.
        signal.signal(number, signal.SIG_IGN)
    replies, sys.stdout = sys.stdout, sys.stderr
    from math_verify import LatexExtractionConfig, grader, parse, verify

    logging.disable()  # A warning would quote the whole completion.
    # Only LaTeX is read: math-verify passes plain expressions to sympy's parser, which evaluates them as Python.
    latex = LatexExtractionConfig(boxed_match_priority=0)
    latex = dataclasses.replace(
        latex, normalization_config=dataclasses.replace(latex.normalization_config, units=False)
    )
    # math-verify compares values to a fixed number of decimal places, so all small ones are equal. No option changes
    # that. Every comparison within tuples, sets, intervals, matrices and equations goes through this one function.
    rounds_alike = grader.sympy_numeric_eq
    grader.sympy_numeric_eq = lambda a, b, *precision: rounds_alike(a, b, *precision) and _same_value(a, b)

    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            *answers, seconds = json.loads(line)
            faulthandler.dump_traceback_later(3 * seconds + 1, exit=True, file=nowhere)  # Works without the GIL.
            # With `any_match`, an answer that does not parse would be searched for a part that does.
            expected, found = (
                parse(f"\\boxed{{{x}}}", [latex], extraction_mode="first_match", parsing_timeout=seconds)
                for x in answers
            )
            is_equal = verify(expected, found, timeout_seconds=seconds)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(bool(is_equal)), file=replies, flush=True)


def _same_value(a: Any, b: Any) -> bool:
    """Whether two sympy expressions agree at any scale. A decimal may round a value that no decimal gives exactly."""
    import sympy

    if a.is_Matrix or b.is_Matrix:
        return True  # Their entries have been compared.
    decimals = a.atoms(sympy.Float) | b.atoms(sympy.Float)
    symbols = sorted(a.free_symbols | b.free_symbols, key=str)
    exact = {x: sympy.Rational(str(x)) for x in decimals}
    point = {x: sympy.Rational(17 + 6 * i, 13) for i, x in enumerate(symbols)}
    a, b = (x.xreplace(exact).doit().subs(point) for x in (a, b))
    try:
        difference = abs((a - b).evalf(maxn=1000, strict=True))
    except sympy.PrecisionExhausted:
        return True  # A thousand digits cancel.
    if difference == 0:
        return True
    are_decimals = all(x.is_Rational and pow(10, x.q.bit_length(), x.q) == 0 for x in (a, b))
    return bool(decimals) and not are_decimals and bool(difference <= _ROUNDING * abs(a.evalf()))


if __name__ == "__main__":
    main()
