"""The rounding and the range search against references that are slow and plain."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from trtq.accuracy.recover import gptq
from trtq.accuracy.recover.input_rows import InputRows
from trtq.accuracy.recover.range_search import _best_narrowing
from trtq.graph.layers import Weighted
from trtq.plan.scales import weight_scales
from trtq.targets.formats import FP8, INT4, INT8, QuantSpec

CODES = {
    INT8: np.arange(-127, 128),
    INT4: np.arange(-8, 8),
    FP8: np.arange(256, dtype=np.uint8).view(FP8.dtype).astype(np.float64),
}


def nearest(values, format):
    codes = CODES[format][~np.isnan(CODES[format])]
    return codes[np.abs(values[..., None] - codes).argmin(-1)]


def papers_gptq(weights, steps, covariance, format):
    """Optimal Brain Quantization: after each input, the others move by a row of the inverse."""
    variances = np.diag(covariance)
    ridge = gptq._DAMPING * variances + gptq._SHRINKAGE * 192 / 600 * np.median(variances)
    inverse = np.linalg.inv(covariance + np.diag(ridge))
    weights, codes = weights.astype(np.float64), np.zeros(weights.shape)
    for at in np.argsort(-variances):
        codes[at] = nearest(weights[at] / steps[at], format)
        error = weights[at] - codes[at] * steps[at]
        weights -= np.outer(inverse[:, at] / inverse[at, at], error)
        inverse -= np.outer(inverse[:, at], inverse[at]) / inverse[at, at]
    return codes


@pytest.mark.parametrize("format", [INT8, FP8, INT4], ids=str)
def test_rounding_gives_the_codes_of_the_papers_algorithm(format):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((600, 192)) + rng.standard_normal((600, 8)) @ rng.random((8, 192))
    weights = rng.standard_normal((192, 6)).astype(np.float32)
    spec = QuantSpec(INT4, 0, 64) if format is INT4 else QuantSpec(format, 1)
    steps = np.broadcast_to(spec.broadcast(weight_scales(weights, spec), 2), weights.shape)
    covariance = rows.T @ rows
    feedback = gptq.feedback_of(covariance[None], len(rows))
    (codes,) = gptq.compensated(weights[None], steps[None], feedback, format)
    assert np.array_equal(codes, papers_gptq(weights, steps, covariance, format))
    assert (codes != format.nearest_codes(weights / steps)).mean() > 0.05


@pytest.mark.parametrize("width", [1, 9, 96, 97, 400])
def test_the_factors_give_back_a_covariance_of_few_rows_and_very_uneven_inputs(width):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((2, 5, width)) * 10.0 ** rng.uniform(-8, 0, width)
    rows[:, :, 3::7] = 0
    covariances = (rows.swapaxes(1, 2) @ rows).astype(np.float32)
    order, matrix, uncancelled = gptq.feedback_of(covariances.copy(), 5)
    assert np.array_equal(matrix, np.tril(matrix))
    product = matrix.swapaxes(1, 2) @ (uncancelled[:, order, None] * matrix)
    spreads = np.sqrt(np.einsum("gii->gi", product))
    error = (product - covariances[:, order][:, :, order]) / spreads[:, None] / spreads[:, :, None]
    assert np.abs(error * (1 - np.eye(width))).max() < 1e-4
    assert (np.einsum("gii->gi", error) > 0.04).all()  # the damping


def layer_of(op, weight, **attrs):
    inputs = [gs.Variable("x"), gs.Constant("w", weight)]
    return Weighted(gs.Node(op, "layer", attrs, inputs, [gs.Variable("y")]), 1)


@pytest.mark.parametrize("transposed", [False, True])
def test_each_block_gets_the_scale_with_the_least_weighted_error(transposed):
    rng = np.random.default_rng(0)
    weight, power = rng.standard_normal((128, 10)).astype(np.float32), rng.random(128) ** 4
    layer = layer_of("Gemm", weight.T if transposed else weight, transB=int(transposed))
    narrowing, noise_left = _best_narrowing(layer, QuantSpec(INT4, int(transposed), 64), power)
    want = np.zeros((2, 10), int)
    for block, output in np.ndindex(want.shape):
        inputs = slice(64 * block, 64 * block + 64)
        values, noises = weight[inputs, output].astype(np.float64), {}
        for by in range(0, 10, 2):
            step = float(np.float16(np.abs(values).max() / 7 * (1 - by / 32)))
            noises[by] = power[inputs] @ (nearest(values / step, INT4) * step - values) ** 2
        want[block, output] = min(noises, key=noises.get)
    assert np.array_equal(narrowing.T if transposed else narrowing, want)
    assert 0.3 < noise_left < 0.9


def test_a_convolutions_rows_are_the_patches_that_its_kernel_meets():
    x = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)  # exact in BF16
    layer = layer_of("Conv", np.ones((2, 3, 3, 2), np.float32), pads=[1, 0, 1, 0], dilations=[1, 2])
    with InputRows([(layer, 8192)], runs=2) as store:
        assert store.read(layer) is None
        for position in (1, 0):
            store.add(position, "x", x[position, None])
        rows = store.read(layer)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])
    for image, got in zip(padded, (rows.fitted, rows.checked), strict=True):
        want = [image[:, i : i + 3, j : j + 3 : 2].ravel().tolist() for i, j in np.ndindex(4, 3)]
        assert sorted(got.astype(float).tolist()) == sorted(want)
