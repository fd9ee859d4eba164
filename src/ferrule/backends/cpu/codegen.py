"""From a plan to an artifact: the emit function for each kind of kernel, and the records that start them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ferrule.backends.cpu.emitter import Argument, CpuEmitter
from ferrule.backends.cpu.kernels import (
    attention,
    attention_backward,
    chain,
    decode_attention,
    norm_backward,
    scatter,
    segments,
)
from ferrule.backends.cpu.kernels.conv import (
    backward_weights,
    depthwise,
    patch_transform,
    pool_backward,
    winograd,
    winograd_1d,
)
from ferrule.backends.cpu.kernels.gemm import amx, driver
from ferrule.backends.cpu.kernels.pointwise import byte_lookup, concat, multi_output, transpose
from ferrule.backends.device import Progress
from ferrule.codegen import reduce, scan, script
from ferrule.codegen.kernel_cache import KernelCache
from ferrule.codegen.runner import scheduler_image
from ferrule.codegen.slots import Scope
from ferrule.codegen.table import Code, TableWriter
from ferrule.ir import Size
from ferrule.llvm import jit
from ferrule.llvm.target import Target
from ferrule.lower.formula import ErrorSite
from ferrule.lower.kernels import PrefixScan, Reduction, RowNormalize
from ferrule.lower.markers import Read
from ferrule.lower.routines import RoutineKernel
from ferrule.lower.steps import Kernel, Plan, Pointwise, Step
from ferrule.lower.views import Address
from ferrule.runtime.abi import Opcode
from ferrule.runtime.artifact import Artifact, Port

TEMPLATES: dict[type, Callable[[Any, CpuEmitter], None]] = {
    Pointwise: transpose.emit_any_pointwise,
    driver.Gemm: driver.emit_gemm,
    amx.AmxGemm: amx.emit_amx_gemm,
    depthwise.DepthwiseWindow: depthwise.emit_depthwise_window,
    winograd.Winograd: winograd.emit_winograd,
    winograd_1d.Winograd1d: winograd_1d.emit_winograd_1d,
    attention.BlockedAttention: attention.emit_attention,
    decode_attention.DecodeAttention: decode_attention.emit_decode_attention,
    Reduction: reduce.emit_reduction,
    RowNormalize: reduce.emit_row_normalize,
    PrefixScan: scan.emit_prefix_scan,
    RoutineKernel: script.emit_routine,
    scatter.ScatterKernel: scatter.emit_scatter,
    byte_lookup.ByteLookupKernel: byte_lookup.emit_byte_lookup,
    concat.ConcatKernel: concat.emit_concat,
    multi_output.MultiOutputPointwise: multi_output.emit_multi_output,
    segments.BuildSegments: segments.emit_build_segments,
    segments.SegmentReduce: segments.emit_segment_reduce,
    backward_weights.ConvBackwardWeights: backward_weights.emit_conv_backward_weights,
    patch_transform.PatchTransform: patch_transform.emit_patch_transform,
    pool_backward.PoolArgmax: pool_backward.emit_pool_argmax,
    pool_backward.PoolBackward: pool_backward.emit_pool_backward,
    attention_backward.AttentionBackward: attention_backward.emit_attention_backward,
    norm_backward.NormBackward: norm_backward.emit_norm_backward,
}
TEMPLATES[chain.Chain] = partial(chain.emit_chain, TEMPLATES)


@dataclass(frozen=True)
class Launch:
    """A step as code. A function is its IR; the first is the kernel, and any others are among its arguments."""

    function: str
    arguments: list[Argument]
    units: Size
    cost: Size
    scratch_bytes: Size
    sites: list[ErrorSite]

    @property
    def functions(self) -> list[str]:
        return [self.function, *dict.fromkeys(each for each in self.arguments if isinstance(each, str))]


class Generator:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.cache = KernelCache[Launch]()

    def launch(self, kernel: Kernel) -> Launch:
        shared, actual, sites = self.cache.lookup(kernel, self._write)
        arguments = [actual[item] if isinstance(item, Address) else item for item in shared.arguments]
        return Launch(shared.function, arguments, shared.units, shared.cost, shared.scratch_bytes, sites)

    def _write(self, kernel: Kernel) -> Launch:
        emitter = CpuEmitter(self.target)
        TEMPLATES[type(kernel)](kernel, emitter)
        return Launch(emitter.builder.text(), emitter.arguments, emitter.units, emitter.cost, emitter.scratch_bytes, [])


class _Writer(TableWriter):
    def __init__(self, plan: Plan, is_guarded: bool, launches: dict[Step, Launch], batch: jit.Batch) -> None:
        super().__init__(plan, is_guarded)
        self.launches, self.batch = launches, batch
        self.functions: list[tuple[int, int]] = []

    def scratch_bytes(self, step: Step) -> Size:
        return self.launches[step].scratch_bytes

    def kernel(self, step: Step, at: Scope) -> tuple[Any, ...]:
        launch, slots, position = self.launches[step], self.slots, len(self.records)
        self.describe(step, at, launch.sites, getattr(step.action, "key", ""))
        self._function(launch.function)
        scratch = self.scratch.get(step) or (slots.number(0),) * 2
        self.records += [slots.of(launch.units, at), slots.of(launch.cost, at), *scratch]
        for argument in launch.arguments:
            if isinstance(argument, Address):
                self.records += self.pointer(argument, at)
            elif isinstance(argument, str):
                self._function(argument)
            else:
                self.records.append(0 if argument is None else slots.of(argument, at))
        return Opcode.KERNEL, position

    def _function(self, text: str) -> None:
        self.functions.append((len(self.records), self.batch.add(text)))
        self.records.append(0)

    def read(self, marker: Read, at: Scope) -> Code:
        symbols = self.slots.symbols
        return [
            (Opcode.READ, symbols[x].number, *self.pointer(marker.source + n, at)) for n, x in enumerate(marker.symbols)
        ]

    def attach(self, port: Port) -> Code:
        return [(Opcode.ADDRESS, port.address, port.register)]


def emit(plan: Plan, target: Target, is_guarded: bool, progress: Progress) -> Artifact:
    """LLVM works on other threads while this one writes the next kernels and the table."""
    generator, launches = Generator(target), dict[Step, Launch]()
    with jit.Batch(target) as batch:
        for step in plan.steps:
            if isinstance(step.action, Kernel):
                launches[step] = generator.launch(step.action)
                for text in launches[step].functions:
                    batch.add(text)
        writer = _Writer(plan, is_guarded, launches, batch)
        artifact = writer.artifact(scheduler_image(target))
        return replace(artifact, image=batch.image(progress), functions=writer.functions)
