"""A kernel together with the host function that launches it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TypeVar

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    IndexType,
    MemRefType,
    ModuleOp,
    StridedLayoutAttr,
    SymbolRefAttr,
    UnitAttr,
)
from xdsl.ir import Attribute, Block, Region, SSAValue

from boxlift.dialects import gpu
from boxlift.dialects.text import print_module
from boxlift.hopper.elements import Element
from boxlift.hopper.limits import TMA_SHARED_ALIGNMENT_BYTES
from boxlift.hopper.recipe import Recipe
from boxlift.hopper.swizzle import SWIZZLE_PERIOD_BYTES
from boxlift.language.builder import Scope, emit, entered, located
from boxlift.language.memory import Array, SharedBuffer, StridedArgument
from boxlift.language.tma import Descriptor
from boxlift.language.values import Value, constant, index, scalar_type
from boxlift.lowering import compile_module

Passed = TypeVar("Passed", Value, Array, Descriptor)

_KERNELS = "kernels"


class Module:
    """Code goes to whichever of `host()` and `kernel()` was entered last. It ends with `launch`."""

    def __init__(self, name: str, *, threads: int) -> None:
        self._name = name
        self._threads = threads
        self._host, self._kernel = Scope(Block()), Scope(Block())
        self._passed: list[SSAValue] = []
        self._shared_in_use = self._shared_bytes = 0
        self._op = ModuleOp([], {"gpu.container_module": UnitAttr()})

    def host(self) -> AbstractContextManager[Block]:
        return entered(self._host)

    def kernel(self) -> AbstractContextManager[Block]:
        return entered(self._kernel)

    def index_argument(self) -> Value:
        return Value(_append_argument(self._host.block, IndexType()), Element.I64)

    def scalar_argument(self, element: Element) -> Value:
        return Value(_append_argument(self._host.block, scalar_type(element)), element)

    def array_argument(self, element: Element) -> Array:
        return Array(
            _append_argument(self._host.block, MemRefType(scalar_type(element), [DYNAMIC_INDEX])), element
        )

    def strided_argument(self, element: Element, rank: int) -> StridedArgument:
        layout = StridedLayoutAttr([*[None] * (rank - 1), 1])
        view_type = MemRefType(scalar_type(element), [DYNAMIC_INDEX] * rank, layout)
        return StridedArgument(_append_argument(self._host.block, view_type), element)

    def parameter(self, value: Passed) -> Passed:
        """Passes a host value to the kernel, and gives it as the kernel sees it."""
        self._passed.append(value.ssa)
        return replace(value, ssa=_append_argument(self._kernel.block, value.ssa.type))

    def allocate_shared(self, byte_count: int, *, swizzled: bool = False) -> SharedBuffer:
        """Aligned for TMA, and if `swizzled`, to the pattern's period."""
        alignment = SWIZZLE_PERIOD_BYTES if swizzled else TMA_SHARED_ALIGNMENT_BYTES
        start = self._shared_in_use + -self._shared_in_use % alignment
        self._shared_in_use = start + byte_count
        self._shared_bytes = max(self._shared_bytes, self._shared_in_use)
        return SharedBuffer(start, byte_count)

    @contextmanager
    def shared_scope(self) -> Iterator[None]:
        """Shared memory that is allocated inside is free again afterwards."""
        in_use = self._shared_in_use
        yield
        self._shared_in_use = in_use

    def launch(self, *, blocks: Value) -> None:
        with self.kernel():
            emit(gpu.ReturnOp())
        with self.host():
            one = index(1).ssa
            emit(
                gpu.LaunchFuncOp(
                    SymbolRefAttr(_KERNELS, [self._name]),
                    [blocks.ssa, one, one],
                    [index(self._threads).ssa, one, one],
                    self._passed,
                    dynamic_shared_bytes=constant(self._shared_bytes, Element.I32).ssa,
                )
            )
            emit(func.ReturnOp())
        kernel = gpu.FuncOp(self._name, Region(self._kernel.block), known_block_size=[self._threads, 1, 1])
        host = func.FuncOp("launch", (self._host.block.arg_types, ()), Region(self._host.block))
        self._op.body.block.add_ops([located(gpu.ModuleOp(_KERNELS, [located(kernel)])), located(host)])

    def text(self) -> str:
        return print_module(self._op, locations=True)

    def compile(self) -> tuple[str, Recipe]:
        """The PTX and how to launch it. This consumes the module."""
        compiled = compile_module(self._op)
        (recipe,) = compiled.recipes
        return compiled.ptx, recipe


def _append_argument(block: Block, argument_type: Attribute) -> SSAValue:
    return block.insert_arg(argument_type, len(block.args))
