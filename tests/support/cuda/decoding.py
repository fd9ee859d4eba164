"""PTX text as the instructions of machine.c. Whatever is not emulated is refused, down to a single modifier."""

import re
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).with_name("machine.c")
OPS, MODES = (
    {name.lower().rstrip("_"): number for number, name in enumerate(re.findall(r"\w+", names))}
    for names in re.findall(r"enum (?:Op|Mode) \{(.*?)\}", SOURCE.read_text(), re.DOTALL)
)
KINDS = {"b": 0, "u": 0, "s": 1, "f": 2, "bf": 3}
TYPE = re.compile(r"(bf|[busf])(8|16|32|64)(x2)?|pred")
# Modifiers that change nothing here. A float instruction without "rn" could be fused, or be approximate.
HARMLESS = {"rn", "lo", "uni", "wrap", "nc", "relaxed", "gpu"}
MUST_ROUND = {"add", "sub", "mul", "fma", "div", "rcp", "sqrt"}
WHOLE_NAMES = {
    "ret": ("ret", "plain", 0, 0, 0),
    "exit": ("ret", "plain", 0, 0, 0),
    "bar.sync": ("bar", "plain", 0, 0, 0),
    "bar.warp.sync": ("meet", "plain", 0, 0, 0),
    "cp.async.cg.shared.global": ("cp", "plain", 0, 0, 0),
    "cp.async.commit_group": ("commit", "plain", 0, 0, 0),
    "cp.async.wait_group": ("wait", "plain", 0, 0, 0),
    "shfl.sync.bfly.b32": ("shfl", "plain", 0, 32, 0),
    "ex2.approx.ftz.f32": ("ex2", "plain", 2, 32, 0),
    "atom.relaxed.gpu.global.cas.b32": ("atom", "plain", 0, 32, 0),
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16": ("ldmatrix", "plain", 0, 16, 0),
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16": ("ldmatrix", "trans", 0, 16, 0),
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32": ("mma", "plain", 2, 16, 8),
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": ("mma", "plain", 2, 16, 16),
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": ("mma", "plain", 3, 16, 16),
}


def operands_of(text):
    """An address is two operands: its base and its offset."""
    text = re.sub(r"\[([^]+]+)\]", r"\1, 0", text)
    return re.findall(r"[^\s,{}\[\]+|]+", text)


class Kernel:
    """The first constants are the kernel's parameters."""

    def __init__(self, ptx):
        ptx = re.sub(r"//.*", "", ptx)
        self.name = re.search(r"\.entry (\w+)", ptx)[1]
        self.capability = int(re.search(r"\.target sm_(\d+)", ptx)[1])
        self.max_threads = int(re.search(r"\.maxntid (\d+)", ptx)[1])
        self.parameters = re.findall(r"\.param \.u64 (?:\.\w+ |\d+ )*(\w+)", ptx)
        self.constants = [0] * len(self.parameters)
        self.numbers = {"%tid.x": 0, "%ctaid.x": 1} | {name: ~n for n, name in enumerate(self.parameters)}
        self.registers, self.bytes = 2, {"shared": 0, "local": 0}
        for space, alignment, name, size in re.findall(r"\.(shared|local) \.align (\d+) \.b8\s+(\w+)\[(\d+)\]", ptx):
            start = self.bytes[space] + -self.bytes[space] % int(alignment)
            self.numbers[name], self.bytes[space] = self.operand(str(start)), start + int(size)
        self.rows, self.lines, labels, branches = [], [], {}, []
        for line in ptx[ptx.index("{") + 1 :].split(";")[:-1]:
            found = re.fullmatch(r"((?:[\s{}]|\$\w+:)*)(?:@(!?)(%\w+)\s+)?(\S+)(.*)", line, re.DOTALL)
            before, negated, guard, name, rest = found.groups()
            labels |= dict.fromkeys(re.findall(r"\$\w+", before), len(self.rows))
            self.line, self.guard = " ".join(line.split()), [self.operand(guard) if guard else 0, bool(negated)]
            if name in ("bra", "bra.uni"):
                branches.append((len(self.rows), rest.strip()))
                self.add("bra", "plain", 0, 0, 0, [])
            elif name == "brx.idx":
                index, table = operands_of(rest)
                targets = re.search(re.escape(table) + r": \.branchtargets([^;]*)", ptx)[1]
                for number, label in enumerate(operands_of(targets)):
                    self.guard = [0, False]
                    self.add("setp", "eq", 0, 32, 0, ["tmp", index, str(number)])
                    self.guard = [self.operand("tmp"), False]
                    branches.append((len(self.rows), label))
                    self.add("bra", "plain", 0, 0, 0, [])
            elif name not in (".branchtargets", ".reg", ".shared", ".local", ".pragma"):
                self.decode(name, rest)
        for row, label in branches:
            self.rows[row][6] = labels[label]
        self.code = np.array(self.rows, np.int32)

    def operand(self, text):
        if text not in self.numbers:
            if text[0] in "-0123456789":
                self.constants.append(
                    (int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)) % 2**64
                )
                self.numbers[text] = -len(self.constants)
            elif re.fullmatch(r"%(r|rd|rs|p)\d+|%SPL|tmp\d*|_", text):
                self.numbers[text], self.registers = self.registers, self.registers + 1
            else:
                raise NotImplementedError(f"the operand {text}")
        return self.numbers[text]

    def add(self, op, mode, kind, bits, count, operands, source=(0, 0)):
        numbers = [*map(self.operand, operands), *[0] * (15 - len(operands))]
        self.rows.append([OPS[op], MODES[mode], kind, bits, *source, count, *self.guard, *numbers])
        self.lines.append(self.line)

    def decode(self, name, rest):
        operands = operands_of(rest)
        if name in WHOLE_NAMES:
            assert not name.startswith("shfl") or operands[3:] == ["31", "-1"], self.line
            return self.add(*WHOLE_NAMES[name], operands)
        if "16x2" in name:
            return self.decode_pair(name, operands)
        op, *words = name.lower().split(".")
        types = [TYPE.fullmatch(word) for word in words]
        if not any(types):
            raise NotImplementedError(self.line)
        (kind, bits), *source = [(KINDS[t[1]], int(t[2])) if t[1] else (0, 1) for t in types if t]
        words = {word for word, type in zip(words, types, strict=True) if not type}
        assert kind < 2 or op not in MUST_ROUND or "rn" in words, f"{self.line} does not round as IEEE 754 does"
        count = int(bool(words & {"cc", "clamp"}))
        modes = words - HARMLESS - {"cc", "clamp", "v2", "v4"}
        if (op, modes) == ("ld", {"param"}) and operands[2] == "0":
            return self.add("cvt", "plain", kind, bits, 0, operands[:2], (kind, bits))
        if op in ("ld", "st"):
            assert modes, f"{self.line} is generic"
            count = len(operands) - 2
            operands = operands[-2:] + operands[:-2] if op == "ld" else operands
        if op == "mov" and "{" in rest:
            op, count = "unpack" if rest.strip()[0] == "{" else "pack", len(operands) - 1
        if op not in OPS or len(modes) > 1 or modes - MODES.keys():
            raise NotImplementedError(self.line)
        return self.add(op, modes.pop() if modes else "plain", kind, bits, count, operands, *source)

    def decode_pair(self, name, operands):
        """An instruction on two short floats at once, as one for each."""
        single, halves = name.replace("16x2", "16"), ["tmp0", "tmp1"]
        results = 2 if name.startswith("setp") else 1
        if name.startswith("cvt"):  # Its first source goes to the upper half.
            sources = [[operands[2]], [operands[1]]]
        else:
            sources = [[f"tmp{half}{n}" for n in range(len(operands) - results)] for half in (2, 3)]
            for lower, upper, operand in zip(*sources, operands[results:], strict=True):
                self.add("unpack", "plain", 0, 32, 2, [lower, upper, operand])
        for target, half in zip(operands[:2] if results == 2 else halves, sources, strict=True):
            self.decode(single, ", ".join([target, *half]))
        if results == 1:
            self.add("pack", "plain", 0, 32, 2, [operands[0], *halves])
