import math

import numpy as np
import polars as pl
import pytest
from numba import njit
from scipy import stats

import polars_bag as pb
from polars_bag.kernels.compiler.compression import copy_selected_lanes
from polars_bag.kernels.compiler.pipeline import KernelCompiler
from polars_bag.kernels.compiler.simd import load_vector
from polars_bag.kernels.data import ranks
from polars_bag.kernels.metrics import error_curve
from polars_bag.kernels.numerics.random import add_sample_counts, draw_integer
from polars_bag.kernels.numerics.reproducible_sums import add_sums, convert_sums_to_floats, sum_rows
from polars_bag.kernels.numerics.sorting import sort_distinct_keys
from polars_bag.kernels.prediction import block_prediction, traversal
from polars_bag.kernels.training import tree
from polars_bag.kernels.tree.layout import decode_keys, encode_keys


def test_encode_keys_preserves_order_and_round_trips():
    values = np.array([-np.inf, -1e308, -1, -5e-324, 0, 5e-324, 1, np.nextafter(1, 2), np.inf])
    keys = encode_keys(values)
    assert keys.tolist() == sorted(set(keys.tolist()))
    assert decode_keys(keys).tolist() == values.tolist()
    assert encode_keys(np.array([-0.0, np.nan])).tolist() == [keys[4], 0]


@njit(pipeline_class=KernelCompiler)
def copy_flagged_values(values, flags, out):
    out_index = 0
    for start in range(0, len(values), 8):
        mask = load_vector(flags, start) > 0
        out_index = copy_selected_lanes(values, start, mask, out, out_index)
    return out_index


@pytest.mark.parametrize("dtype", [np.uint32, np.float64])
def test_copy_selected_lanes_matches_boolean_indexing_for_every_mask(dtype):
    flags = np.unpackbits(np.arange(256, dtype=np.uint8)).astype(np.int32)
    values = (np.random.default_rng(0).random(len(flags)) * 1e9).astype(dtype)
    out = np.zeros_like(values)
    assert out[: copy_flagged_values(values, flags, out)].tolist() == values[flags > 0].tolist()


def sum_in_chunks(addends, n_chunks):
    chunk_sums = np.empty((n_chunks, 4), np.int64)
    sum_rows(addends.reshape(n_chunks, -1), chunk_sums)
    return float(convert_sums_to_floats(add_sums(chunk_sums)))


@pytest.mark.parametrize("max_exponent", [1, 30, 250])
def test_sums_are_accurate_and_independent_of_order_and_chunking(max_exponent):
    rng = np.random.default_rng(max_exponent)
    addends = rng.normal(size=4096) * 10.0 ** rng.uniform(-max_exponent, max_exponent, 4096)
    distinct_sums = {
        sum_in_chunks(rng.permutation(addends), n_chunks) for n_chunks in (1, 2, 16, 256)
    }
    assert len(distinct_sums) == 1
    assert distinct_sums.pop() == pytest.approx(math.fsum(addends), rel=1e-13)


@njit(pipeline_class=KernelCompiler)
def sort_keys_and_count_draws(keys, element_count, out, rng_states, batch_counts, scalar_counts):
    sort_distinct_keys(keys, element_count, out)
    add_sample_counts(rng_states[0], element_count, batch_counts)
    for _ in range(element_count):
        scalar_counts[draw_integer(rng_states[1], len(scalar_counts))] += 1


@pytest.mark.parametrize("element_count", [1, 16, 17, 128, 129, 256, 257, 700, 5000])
def test_sort_matches_numpy_and_batch_draws_match_scalar_draws(element_count):
    keys = np.random.default_rng(element_count).permutation(element_count + 16) - 100
    expected = np.sort(keys[:element_count])
    out = np.empty(element_count, np.int64)
    rng_states = np.ones((2, 1), np.uint64)
    batch_counts, scalar_counts = np.zeros((2, 20), np.int32)
    sort_keys_and_count_draws(keys, element_count, out, rng_states, batch_counts, scalar_counts)
    assert out.tolist() == expected.tolist()
    assert batch_counts.tolist() == scalar_counts.tolist()
    assert rng_states[0] == rng_states[1]
    assert stats.chisquare(batch_counts).pvalue > 0.001


def count_compiled_signatures(matrix):
    for y in (matrix[:, 0], pl.Series(matrix[:, 0] > 0.5)):
        model = pb.Bag(matrix).fit(y, n_trees=2, weights=matrix[:, 1])
        pb.Bag(matrix).predict(model, use_instance_for_tree=matrix[:, :2] > 0.5)
        pb.Bag(matrix).error(model, y, weights=matrix[:, 1])
    kernels = [
        tree.grow_trees,
        ranks.compute_ranks,
        traversal.quantize_block,
        block_prediction.predict_rows,
        error_curve.compute_error_curve,
    ]
    return [len(kernel.signatures) for kernel in kernels]


def test_array_layout_does_not_trigger_recompilation():
    X = np.random.default_rng(0).random((60, 6))
    read_only_matrix = X.copy()
    read_only_matrix.flags.writeable = False
    expected_counts = count_compiled_signatures(X)
    for matrix in (
        read_only_matrix,
        np.asfortranarray(X),
        X[::2, ::2],
        X[:1],
        X.astype(np.float32),
    ):
        assert count_compiled_signatures(matrix) == expected_counts
