"""`ferrule devices`."""

from collections.abc import Callable

from ferrule.cli import display
from ferrule.cli.commands import app
from ferrule.errors import FerruleError
from ferrule.runtime.system import usable_cores

# Those of a processor's instructions that change which kernels run, by LLVM's names.
_NOTABLE = ("avxvnni", "avx512vnni", "avx512bf16", "amx-int8", "amx-bf16", "dotprod", "i8mm", "bf16")


def _cpu() -> dict[str, str]:
    from ferrule.llvm.target import current_target

    target, cores = current_target(), usable_cores()
    facts = [target.name, *filter(target.has, _NOTABLE), f"{cores} thread{'s' * (cores > 1)}"]
    return {"cpu": f"{target.processor} ({', '.join(facts)})"}


def _opencl() -> dict[str, str]:
    from ferrule.backends.gpu.opencl.discovery import describe_devices

    return describe_devices()


def _cuda() -> dict[str, str]:
    from ferrule.backends.gpu.cuda import list_cards

    return {
        f"cuda:{card.number}": f"{card.name} (compute capability {card.capability[0]}.{card.capability[1]}, "
        f"{card.processors} units, {card.memory >> 20} MB)"
        for card in list_cards()
    }


# Each gives a line about every device of its kind, by the name that `compile` takes.
LISTS: dict[str, Callable[[], dict[str, str]]] = {
    "cpu": _cpu,
    "opencl": _opencl,
    "cuda": _cuda,
    "reference": lambda: {"reference": "the NumPy interpreter, for checking"},
}


@app.command()
def devices() -> None:
    """List the devices, and say what a missing one needs."""
    for kind, describe in LISTS.items():
        try:
            found = describe()
        except FerruleError as error:
            found = {kind: f"unavailable: {error}"}
        for name, description in found.items():
            display.row(name, description)
