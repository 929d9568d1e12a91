"""Branchless filtering of a SIMD vector, by a table of permutations.

LLVM's own compressing store has a branch per lane on processors without AVX-512.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from polars_bag.kernels.compiler.simd import SIMD_WIDTH, define_intrinsic, get_element_pointer

_INT32 = ir.IntType(32)
_WORD_VECTOR = ir.VectorType(_INT32, SIMD_WIDTH)


def _get_permutation_table(module: Any, words_per_lane: int) -> Any:
    """Return a constant array of word indices per lane mask, with the selected lanes first."""
    name = f"compression_permutations_{words_per_lane}"
    if name not in module.globals:
        masks = np.arange(2 ** (SIMD_WIDTH // words_per_lane))[:, None]
        is_selected = masks >> np.arange(SIMD_WIDTH) // words_per_lane & 1
        content = bytearray(np.argsort(1 - is_selected, kind="stable").astype(np.uint8).tobytes())
        table = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(content)), name)
        table.initializer = table.value_type(content)
        table.global_constant = True
        table.linkage = "linkonce_odr"
    return module.globals[name]


def _compress_words(builder: Any, words: Any, mask_bits: Any, words_per_lane: int) -> Any:
    index_vector_type = ir.VectorType(ir.IntType(8), SIMD_WIDTH)
    table = _get_permutation_table(builder.module, words_per_lane)
    table_pointer = builder.bitcast(table, index_vector_type.as_pointer())
    word_indices = builder.load(builder.gep(table_pointer, [mask_bits]), align=1)
    word_indices = builder.zext(word_indices, _WORD_VECTOR)
    compressed_words = _WORD_VECTOR(None)
    # LLVM recognizes this sequence as one variable permutation.
    for i in map(_INT32, range(SIMD_WIDTH)):
        word = builder.extract_element(words, builder.extract_element(word_indices, i))
        compressed_words = builder.insert_element(compressed_words, word, i)
    return compressed_words


@define_intrinsic
def copy_selected_lanes(
    typing_context: Any, source: Any, start: Any, mask: Any, out: Any, out_start: Any
) -> Any:
    """Copy the elements of `source[start : start + SIMD_WIDTH]` that `mask` selects to `out`.

    Return `out_start` plus their count. Up to SIMD_WIDTH elements after those are overwritten with
    other elements of that range. Elements have 32 or 64 bits.
    """
    words_per_lane = source.dtype.bitwidth // 32
    lane_count = SIMD_WIDTH // words_per_lane

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def get_pointer(array_type: Any, array: Any, index: Any) -> Any:
            address = get_element_pointer(context, builder, array_type, array, index, lane_count)
            return builder.bitcast(address, _WORD_VECTOR.as_pointer())

        out_index = args[4]
        make_index = out_index.type
        all_bits = builder.zext(builder.bitcast(args[2], ir.IntType(SIMD_WIDTH)), make_index)
        for lane in map(make_index, range(0, SIMD_WIDTH, lane_count)):
            mask_bits = builder.and_(builder.lshr(all_bits, lane), make_index(2**lane_count - 1))
            words = builder.load(get_pointer(source, args[0], builder.add(args[1], lane)), align=1)
            words = _compress_words(builder, words, mask_bits, words_per_lane)
            builder.store(words, get_pointer(out, args[3], out_index), align=1)
            out_index = builder.add(out_index, builder.ctpop(mask_bits))
        return out_index

    return types.intp(source, types.intp, mask, out, types.intp), emit_ir
