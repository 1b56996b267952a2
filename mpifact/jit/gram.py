"""An intrinsic that accumulates a Gram matrix, a sum of outer products, in SIMD registers."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from mpifact.jit.vectors import (
    CACHE_LINE_BYTES,
    FMA_FLAGS,
    REGISTER_BYTES,
    REGISTER_COUNT,
    define_intrinsic,
    emit_element_pointer,
    emit_prefetch,
    emit_splat,
)

_STRIP_REGISTERS = 3 if REGISTER_COUNT == 16 else 4  # The number of registers loaded from a tile row at a time.
Panel = list[tuple[int, int]]  # The matrix row and first column of each accumulator register.


def _plan_panels(size: int, lanes: int) -> Iterator[Panel]:
    """Yield panels that cover the lower triangle of a `size` x `size` matrix, each of which fits in the registers.

    The partition minimises the number of panels, and then the size of the largest.
    """
    strip_width = _STRIP_REGISTERS * lanes
    panel_limits = range(_STRIP_REGISTERS, REGISTER_COUNT - _STRIP_REGISTERS)
    for strip_start in range(0, size, strip_width):
        strip_stop = strip_start + strip_width
        rows = [
            [(row, column) for column in range(strip_start, min(row + 1, strip_stop), lanes)]
            for row in range(strip_start, size)
        ]
        yield from min((_group_rows(rows, max_registers) for max_registers in panel_limits), key=len)


def _group_rows(rows: list[Panel], max_registers: int) -> list[Panel]:
    """Return consecutive `rows` merged into panels of at most `max_registers` accumulators."""
    panels: list[Panel] = [[]]
    for row_registers in rows:
        if len(panels[-1]) + len(row_registers) > max_registers:
            panels.append([])
        panels[-1] += row_registers
    return panels


def _get_panel_shape(panel: Panel) -> Panel:
    """Return `panel` translated to start at row 0."""
    first_row = panel[0][0]
    return [(row - first_row, column) for row, column in panel]


@contextmanager
def _emit_rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Emit a loop of `count` iterations with unrolling disabled, since unrolling would spill the accumulators."""
    with cgutils.for_range(builder, count) as loop:
        yield loop
        latch_block = builder.block
    loop_id = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    # LLVM requires the first operand of loop metadata to be the node itself.
    loop_id.operands = (loop_id, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    latch_block.terminator.set_metadata("llvm.loop", loop_id)


@define_intrinsic
def add_outer_products(
    typing_context: Any,
    gram: Any,
    gram_offset: Any,
    tile: Any,
    count: Any,
    size: Any,
    width: Any,
    table: Any,
    prefetch_rows: Any,
    prefetch_start: Any,
    prefetches_per_row: Any,
) -> Any:
    """Add t t' to the `size` x `size` matrix at `gram[gram_offset]`, for each of the first `count` rows t of `tile`.

    The row stride of both is `width`, a multiple of the register length. Only the lower triangle is valid.
    For each tile row, also prefetch the next `prefetches_per_row` rows of `table` that
    `prefetch_rows[prefetch_start:]` lists, so that memory latency overlaps with arithmetic.
    """
    if not all(isinstance(constant, types.IntegerLiteral) for constant in (size, width, prefetches_per_row)):
        return None
    lanes = REGISTER_BYTES * 8 // tile.dtype.bitwidth
    stride = width.literal_value
    prefetch_count = prefetches_per_row.literal_value

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        gram_argument, tile_argument, table_argument, prefetch_argument = 0, 2, 6, 7  # Indices into `args`.
        matrix_start = args[1]
        row_count = args[3]
        first_prefetch = args[8]
        scalar_type = context.get_value_type(tile.dtype)
        register_type = ir.VectorType(scalar_type, lanes)
        row_index_type = context.get_value_type(prefetch_rows.dtype)

        def emit_pointer(argument: int, base: Any, offset: int, pointee_type: Any) -> Any:
            index = builder.add(base, base.type(offset))
            return emit_element_pointer(context, builder, signature.args[argument], args[argument], index, pointee_type)

        def emit_panel(panel: Panel, row_shift: Any, cache_lines: list[tuple[int, int]]) -> None:
            """Emit the accumulation of `panel`, shifted by `row_shift` rows, and the prefetches of `cache_lines`."""
            accumulators = {cell: cgutils.alloca_once_value(builder, register_type(None)) for cell in panel}
            with _emit_rolled_loop(builder, row_count) as loop:
                row_start = builder.mul(loop.index, loop.index.type(stride))
                list_start = builder.add(first_prefetch, builder.mul(loop.index, loop.index.type(prefetch_count)))
                for list_offset, byte_offset in cache_lines:
                    table_row = builder.load(emit_pointer(prefetch_argument, list_start, list_offset, row_index_type))
                    table_offset = builder.mul(builder.zext(table_row, row_start.type), row_start.type(stride))
                    emit_prefetch(builder, emit_pointer(table_argument, table_offset, 0, scalar_type), byte_offset)
                rows = sorted({row for row, _ in panel})
                columns = sorted({column for _, column in panel})
                shifted_start = builder.add(row_start, row_shift)
                right_operands = {
                    column: builder.load(emit_pointer(tile_argument, row_start, column, register_type), align=1)
                    for column in columns
                }
                for row in rows:
                    left_scalar = builder.load(emit_pointer(tile_argument, shifted_start, row, scalar_type))
                    left_operand = emit_splat(builder, left_scalar, lanes)
                    for column in columns:
                        if (row, column) not in accumulators:
                            continue
                        accumulator = accumulators[row, column]
                        product = builder.fmul(left_operand, right_operands[column], flags=FMA_FLAGS)
                        builder.store(builder.fadd(builder.load(accumulator), product, flags=FMA_FLAGS), accumulator)
            panel_start = builder.add(matrix_start, builder.mul(row_shift, row_shift.type(stride)))
            for (row, column), accumulator in accumulators.items():
                target = emit_pointer(gram_argument, panel_start, row * stride + column, register_type)
                builder.store(builder.fadd(builder.load(target, align=1), builder.load(accumulator)), target, align=1)

        # Consecutive panels of equal shape share one loop body, which limits the compile time of a large triangle.
        panels = _plan_panels(size.literal_value, lanes)
        panel_runs = [list(run) for _, run in itertools.groupby(panels, _get_panel_shape)]
        # The prefetches are divided evenly among the panels that do not share a loop body.
        single_count = sum(len(run) == 1 for run in panel_runs)
        row_bytes = stride * tile.dtype.bitwidth // 8
        cache_lines = [
            (list_offset, byte_offset)
            for byte_offset in range(0, row_bytes, CACHE_LINE_BYTES)
            for list_offset in range(prefetch_count)
        ]
        line_count = len(cache_lines)
        cache_line_batches = (
            cache_lines[line_count * index // single_count : line_count * (index + 1) // single_count]
            for index in range(single_count)
        )
        for panel, *repeats in panel_runs:
            if repeats:
                row_step = repeats[0][0][0] - panel[0][0]
                with _emit_rolled_loop(builder, row_count.type(1 + len(repeats))) as loop:
                    emit_panel(panel, builder.mul(loop.index, loop.index.type(row_step)), [])
            else:
                emit_panel(panel, row_count.type(0), next(cache_line_batches))

    signature = types.void(
        gram, types.intp, tile, types.intp, size, width, table, prefetch_rows, types.intp, prefetches_per_row
    )
    return signature, generate_code
