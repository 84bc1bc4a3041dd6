"""Compiles a program, and works out what a device holds while it runs."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax

from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.planning._collectives import Collective, collectives
from jaxrl_lm.planning._program import Program
from jaxrl_lm.runtime import bytes_per_device

# The ways in which versions of libtpu say how much a program asked for.
_ASKED = re.compile(
    r"\(([\d.]+)([KMGT])\) exceeds available HBM|Used ([\d.]+)([KMGT]) of \S+ hbm|Allocation \(size=(\d+)()\)"
)
_UNITS = ("", "K", "M", "G", "T")


@dataclasses.dataclass(frozen=True)
class Compiled:
    """Sizes are bytes on one device."""

    program: Program
    fits: bool
    total: int  # At the program's peak, with all that stays on the device meanwhile.
    arguments: int
    temporary: int | None = None  # None if the compiler refused the program.
    collectives: Sequence[Collective] = ()


def compile_program(program: Program, resident: Any, limit: int, options: Any = None) -> Compiled:
    """The compiler knows only a program's own arguments, so the rest of what is `resident` is added here."""
    arguments = bytes_per_device(program.arguments)
    others = bytes_per_device((resident, program.beside, program.arguments)) - arguments
    try:
        executable = program.lower().compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if (asked := bytes_asked_for(str(error))) is None:
            raise UserError(
                f"The compiler refused the program {program.name!r} ({summarize(error)}). Try a lower max_length, or "
                "compute_dtype=float32, which uses no attention kernel."
            ) from error
        return Compiled(program, False, others + max(asked, arguments), arguments)
    memory: Any = executable.memory_analysis()
    # The compiler leaves out arguments that are not read, and adds padding to the others.
    unread = max(arguments - memory.argument_size_in_bytes, 0)
    total = others + unread + peak(memory) + memory.generated_code_size_in_bytes
    found = collectives(executable.as_text() or "")
    return Compiled(program, total <= limit, total, memory.argument_size_in_bytes, memory.temp_size_in_bytes, found)


def peak(memory: Any) -> int:
    return int(memory.peak_memory_in_bytes)


def bytes_asked_for(message: str) -> int | None:
    if not (match := _ASKED.search(message)) or "vmem" in message.splitlines()[0].lower():
        return None
    number, unit = (x for x in match.groups() if x is not None)
    return int(float(number) * 1024 ** _UNITS.index(unit))
