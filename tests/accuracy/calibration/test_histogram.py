import functools
import operator

import numpy as np
import pytest

from trtq.accuracy.calibration.histogram import Histogram
from trtq.accuracy.calibration.thresholds import threshold
from trtq.targets.formats import INT8

METHODS = ("auto", "max", "percentile", "entropy", "mse")


def heavy_tailed(seed, count=200_000):
    return np.random.default_rng(seed).standard_t(4, count).astype(np.float32)


@pytest.mark.parametrize("seed", range(8))
def test_order_and_batching_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    values = (heavy_tailed(seed, 5000) * 10.0 ** rng.uniform(-12, 12, 5000)).astype(np.float32)
    values = values[np.argsort(np.abs(values))]
    parts = [Histogram.of(part) for part in np.split(values, np.sort(rng.integers(0, 5000, 9)))]
    for order in parts, parts[::-1], [parts[i] for i in rng.permutation(10)]:
        merged = functools.reduce(operator.add, order)
        assert np.array_equal(merged.counts, Histogram.of(values).counts)
        assert merged.largest == np.abs(values).max()


def of_batch(values):
    return Histogram.of_batch(values, np.concatenate([values.min(1), values.max(1)]), 20)


@pytest.mark.parametrize("column", range(4))
def test_thinning_passes_over_no_column(column):
    values = np.zeros((1, 40_000, 4), np.float32)  # of which one in four is counted
    values[..., column] = 1
    counts = of_batch(values.reshape(1, -1)).counts
    assert counts[1:].sum() / counts.sum() == pytest.approx(0.25, abs=0.01)


def test_thinning_large_samples_keeps_the_extremes_the_ranges_and_batch_independence():
    values = heavy_tailed(3, 2 << 20).reshape(2, -1)
    thinned, whole = of_batch(values), Histogram.of(values)
    apart = of_batch(values[1:]) + of_batch(values[:1])
    assert np.array_equal(thinned.counts, apart.counts)
    assert thinned.largest == whole.largest
    assert threshold(thinned, "percentile", INT8) == pytest.approx(
        threshold(whole, "percentile", INT8), rel=0.1
    )


def test_counts_agree_with_numpy():
    values = heavy_tailed(0)
    histogram = Histogram.of(values)
    used = np.flatnonzero(histogram.counts)[-1] + 1
    expected, _ = np.histogram(np.abs(values).astype(np.float64), histogram.edges[: used + 1])
    assert np.array_equal(histogram.counts[:used], expected)


@pytest.mark.parametrize("method", METHODS)
def test_empty_zero_constant_and_infinite_tensors(method):
    def of(*values):
        return threshold(Histogram.of(np.array(values, np.float32)), method, INT8)

    assert of() == of(0, -0.0) == of(-np.inf) == 0
    assert of(*[3.0] * 9, np.inf) == pytest.approx(3, rel=0.01)
    assert of(3e38) == pytest.approx(3e38, rel=0.01)
    assert 0 <= of(1e-42) < 1e-41


def test_nan_is_not_hidden():
    with pytest.raises(ValueError, match="NaN"):
        Histogram.of(np.array([1, np.nan, np.inf]))


def test_percentile_matches_numpy():
    values = heavy_tailed(1)
    expected = np.percentile(np.abs(values), 99.99, method="inverted_cdf")
    assert threshold(Histogram.of(values), "percentile", INT8) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_mse_is_as_good_as_brute_force(seed):
    values = np.random.default_rng(seed).laplace(size=100_000).astype(np.float32)

    def error(limit):
        return (
            (np.clip(np.rint(values * 127 / limit), -127, 127) * limit / 127 - values) ** 2
        ).mean()

    best = min(map(error, np.linspace(0.3, 1, 100) * np.abs(values).max()))
    assert error(threshold(Histogram.of(values), "mse", INT8)) < 1.03 * best


@pytest.mark.parametrize("relu", [False, True])
def test_entropy_is_as_good_as_the_plain_search(relu):
    values = np.maximum(heavy_tailed(2), 0) if relu else heavy_tailed(2)
    counts, edges = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))
    counts[0] = counts[1]

    def divergence(cut):
        p = counts[:cut].astype(float)
        level = np.arange(cut) * 128 // cut
        q = (np.bincount(level, p) / np.maximum(np.bincount(level, p > 0), 1))[level] * (p > 0)
        p[-1] += counts[cut:].sum()
        p, q = p / p.sum(), q / q.sum()
        with np.errstate(divide="ignore"):
            return (p[p > 0] * np.log(p[p > 0] / q[p > 0])).sum()

    best = min(range(128, 2049), key=divergence)
    ours = round(threshold(Histogram.of(values), "entropy", INT8) / edges[1])
    assert best < 0.8 * 2048
    assert ours == pytest.approx(best, rel=0.1)
    assert divergence(ours) < 1.05 * divergence(best)
