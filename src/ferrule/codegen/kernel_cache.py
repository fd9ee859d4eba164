"""Steps that differ only in their addresses and error sites share one compiled kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

from ferrule.ir import DType
from ferrule.lower.formula import ErrorSite
from ferrule.lower.steps import Kernel, with_leaves
from ferrule.lower.views import Address, Buffer

Compiled = TypeVar("Compiled")


@cache
def _placeholder(number: int, dtype: DType) -> Address:
    return Address(Buffer(dtype, number))


class KernelCache(Generic[Compiled]):
    def __init__(self) -> None:
        self.compiled: dict[Kernel, Compiled] = {}

    def lookup(
        self, kernel: Kernel, compile: Callable[[Kernel], Compiled]
    ) -> tuple[Compiled, dict[Address, Address], list[ErrorSite]]:
        """Compile the kernel with placeholders for its addresses and numbers for its sites, unless that was done.

        Returns the result, the address that each placeholder stands for, and the sites in the order of their numbers.
        """
        addresses: dict[Address, Address] = {}
        sites: dict[ErrorSite, ErrorSite] = {}

        def anonymous(leaf: Address | ErrorSite) -> Address | ErrorSite:
            if isinstance(leaf, ErrorSite):
                return sites.setdefault(leaf, ErrorSite("", len(sites)))
            return addresses.setdefault(leaf, _placeholder(len(addresses), leaf.dtype))

        general = with_leaves(kernel, anonymous)
        if (compiled := self.compiled.get(general)) is None:
            compiled = self.compiled[general] = compile(general)
        return compiled, {placeholder: address for address, placeholder in addresses.items()}, list(sites)
