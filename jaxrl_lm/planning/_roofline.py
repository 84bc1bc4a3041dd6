"""How long a program must take at the chip's published peak rates. A real one takes longer."""

from jaxrl_lm.accelerators import Rates
from jaxrl_lm.planning._compiling import Compiled


def seconds(compiled: Compiled, rates: Rates) -> dict[str, float]:
    """For one run, by what may limit it. At best the three overlap."""
    work = compiled.program.work
    received = sum(x.size * x.runs * (2 if x.kind == "all-reduce" else 1) for x in compiled.collectives)
    return {
        "compute": work.flops / rates.flops,
        "memory": work.bytes_read / rates.memory,
        "network": received / rates.network,
    }
