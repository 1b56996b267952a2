"""Bit set operations for kernels. A mask is a vector of 64-bit words, interpreted as one wide integer.

The word count of a mask must be a power of two: LLVM has miscompiled other counts, such as 17.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mpifact.common import Array
from mpifact.jit.compiler import compile_helper
from mpifact.jit.vectors import REGISTER_BYTES, allocate_aligned_zeros, define_intrinsic, emit_element_pointer

WORDS_PER_REGISTER = REGISTER_BYTES // 8
_WORD_TYPE = ir.IntType(64)


def allocate_packed_zeros(row_count: int, word_count: int) -> Array:
    """Return a zero bit matrix of `row_count` x `word_count` words.

    The buffer is padded by one register, because kernels load full registers and may read past the last word.
    """
    size = row_count * word_count
    buffer = allocate_aligned_zeros((size + WORDS_PER_REGISTER,), np.uint64)
    return buffer[:size].reshape(row_count, word_count)


def _emit_cast_to_integer(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.IntType(64 * getattr(bits.type, "count", 1)))


@define_intrinsic
def has_any_bit(typing_context: Any, mask: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = _emit_cast_to_integer(builder, args[0])
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate_code


@define_intrinsic
def clear_bits(typing_context: Any, bits: Any, bits_to_clear: Any) -> Any:
    """Return `bits` AND NOT `bits_to_clear`, which are both masks or both words."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.and_(args[0], builder.not_(args[1]))

    return bits(bits, bits), generate_code


@define_intrinsic
def find_lowest_bit(typing_context: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit in `bits`, a nonzero mask or word."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.trunc(builder.cttz(_emit_cast_to_integer(builder, args[0]), ir.IntType(1)(1)), _WORD_TYPE)

    return types.int64(bits), generate_code


@define_intrinsic
def extract_word(typing_context: Any, mask: Any, position: Any) -> Any:
    """Return the 64 bits of `mask` that start at bit `position`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = _emit_cast_to_integer(builder, args[0])
        return builder.trunc(builder.lshr(bits, builder.zext(args[1], bits.type)), _WORD_TYPE)

    return types.int64(mask, types.int64), generate_code


@define_intrinsic
def popcount(typing_context: Any, word: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate_code


@define_intrinsic
def accumulate_bit_counts(typing_context: Any, counters: Any, offset: Any, words: Any) -> Any:
    """Add bit s of byte b of the n-byte vector `words` to the byte counter `counters[offset + s * n + b]`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector_type = args[2].type
        for bit in range(8):
            start = builder.add(args[1], args[1].type(8 * vector_type.count * bit))
            pointer = emit_element_pointer(context, builder, counters, args[0], start, vector_type)
            shifted = builder.lshr(args[2], vector_type([bit] * vector_type.count))
            increments = builder.and_(shifted, vector_type([2**64 // 255] * vector_type.count))  # Bit 0 of each byte.
            builder.store(builder.add(builder.load(pointer, align=1), increments), pointer, align=1)

    return types.void(counters, types.intp, words), generate_code


@define_intrinsic
def pack_nonzero_bits(typing_context: Any, integers: Any, offset: Any) -> Any:
    """Return a word whose bit b is set if `integers[offset + b]` is nonzero."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = ir.VectorType(context.get_value_type(integers.dtype), 64)
        values = builder.load(emit_element_pointer(context, builder, integers, args[0], args[1], vector_type), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", values, vector_type(None)), _WORD_TYPE)

    return types.uint64(integers, types.intp), generate_code


@compile_helper
def mix_bits(word: Any) -> Any:
    """Return a bijective hash of `word`, computed by the SplitMix64 finalizer."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@compile_helper
def list_set_bits(positions: Array, masks: Array, row: int) -> int:
    """Write the positions of the set bits of `masks[row]` to `positions`, and return their count."""
    count = 0
    for word in range(masks.shape[1]):
        bits = masks[row, word]
        while bits:
            positions[count] = 64 * word + find_lowest_bit(bits)
            bits = bits & bits - np.uint64(1)
            count = count + 1
    return count
