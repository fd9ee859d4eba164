"""ELF objects joined into one position-independent image.

    [each object's code and constants] [a jump stub for each import] [an address slot for each import]

One block keeps code within reach of its constants wherever it is mapped. The loader only has to fill the slots.
Relocations follow the System V x86-64 psABI and Arm's "ELF for the Arm 64-bit Architecture".
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ferrule.runtime.image import Image

_X86_64, _AARCH64 = 62, 183
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_RELA, _SHF_ALLOC = 1, 2, 4, 2
STUB_BYTES = 16

_X86_RELATIVE = {2: "PC32", 4: "PLT32"}
_X86_SLOT = {9: "GOTPCREL", 41: "GOTPCRELX", 42: "REX_GOTPCRELX"}
_ARM_PREL32, _ARM_PAGE, _ARM_BRANCHES = 261, 275, (282, 283)
# The low twelve bits of an address, counted in units of the access: ADD, then loads of 1 to 16 bytes.
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Object:
    def __init__(self, content: bytes, image: bytearray) -> None:
        """Appends the sections that are needed at run time to `image`."""
        self.content, (self.machine,) = content, struct.unpack_from("<H", content, 18)
        (table,), (size, count) = struct.unpack_from("<Q", content, 40), struct.unpack_from("<HH", content, 58)
        self.sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", content, table + n * size)) for n in range(count)]
        self.places: dict[int, int] = {}
        for number, section in enumerate(self.sections):
            if section.kind == _SHT_PROGBITS and section.flags & _SHF_ALLOC:
                image += bytes(-len(image) % max(section.alignment, 64))
                self.places[number] = len(image)
                image += self.bytes_of(section)
        symbols = next(section for section in self.sections if section.kind == _SHT_SYMTAB)
        names = self.bytes_of(self.sections[symbols.link])
        # Each symbol's name, and its place in the image if it is defined here.
        self.symbols = [
            (names[name : names.index(0, name)].decode(), self.places[home] + value if home in self.places else None)
            for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", self.bytes_of(symbols))
        ]

    def bytes_of(self, section: _Section) -> bytes:
        return self.content[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[tuple[int, int, str, int | None, int]]:
        """The place in the image, the kind, the symbol's name and place, and the addend."""
        for section in self.sections:
            if section.kind == _SHT_RELA and section.info in self.places:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self.bytes_of(section)):
                    yield self.places[section.info] + offset, kind, *self.symbols[symbol], addend


def link(contents: Sequence[bytes]) -> Image:
    """The image's entries are the objects' functions named `main`, in order."""
    image = bytearray()
    objects = [_Object(content, image) for content in contents]
    relocations = [relocation for each in objects for relocation in each.relocations()]
    imports = list(dict.fromkeys(name for _, _, name, place, _ in relocations if place is None))
    image += bytes(-len(image) % STUB_BYTES)
    stubs = {name: len(image) + STUB_BYTES * number for number, name in enumerate(imports)}
    slots = {name: len(image) + STUB_BYTES * len(imports) + 8 * number for number, name in enumerate(imports)}
    for name in imports:
        image += _stub(objects[0].machine, slots[name] - stubs[name]).ljust(STUB_BYTES, b"\0")
    image += bytes(8 * len(imports))
    for where, kind, name, place, addend in relocations:
        if objects[0].machine == _X86_64 and kind in _X86_SLOT and place is None:
            struct.pack_into("<i", image, where, slots[name] + addend - where)
        else:
            _relocate(image, objects[0].machine, kind, where, (stubs[name] if place is None else place) + addend)
    entries = [next(place for name, place in each.symbols if name == "main" and place is not None) for each in objects]
    return Image(bytes(image), tuple(entries), tuple(imports))


def without_stubs(image: Image) -> bytes:
    """The code and constants. Each import's stub is expected next, in order, `STUB_BYTES` apart."""
    return image.content[: len(image.content) - (STUB_BYTES + 8) * len(image.imports)]


def _stub(machine: int, distance: int) -> bytes:
    if machine == _X86_64:
        return struct.pack("<BBi", 0xFF, 0x25, distance - 6)  # jmp [rip + distance]
    return struct.pack("<II", 0x58000010 | distance // 4 << 5, 0xD61F0200)  # ldr x16, slot; br x16


def _relocate(image: bytearray, machine: int, kind: int, where: int, goal: int) -> None:
    if (machine == _X86_64 and kind in _X86_RELATIVE) or (machine, kind) == (_AARCH64, _ARM_PREL32):
        return struct.pack_into("<i", image, where, goal - where)
    if machine == _AARCH64 and kind == _ARM_PAGE:  # Images are mapped at the start of a page.
        pages = (goal >> 12) - (where >> 12)
        bits = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif machine == _AARCH64 and kind in _ARM_LOW_BITS:
        bits = (goal & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
    elif machine == _AARCH64 and kind in _ARM_BRANCHES:
        bits = (goal - where) >> 2 & 0x3FFFFFF
    else:
        raise AssertionError(f"LLVM used relocation {kind} of machine {machine}, which the linker lacks")
    struct.pack_into("<I", image, where, struct.unpack_from("<I", image, where)[0] | bits)
