"""The probe's tables against a count of each channel by itself."""

import numpy as np
import pytest

from trtq.recover import probe


@pytest.mark.parametrize("shape", [(2, 3, 150), (3, 20, 7), (40, 5, 1), (2, 70, 1), (0, 3, 4)])
def test_tables_do_not_depend_on_chunks(shape, monkeypatch):
    monkeypatch.setattr(probe, "_CHUNK", 64)
    x, g = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    largest = np.full(shape[1], 2, np.float32)  # which some values exceed
    counts, weights = probe._tables(x, g, largest)
    top = probe.BINS - 1
    for channel in range(shape[1]):
        bins = np.ceil(top * np.sqrt(np.abs(x[:, channel]).ravel() / 2)).clip(0, top).astype(int)
        bins = top + np.where(x[:, channel].ravel() < 0, -bins, bins)
        squares = np.square(g[:, channel]).ravel()
        np.testing.assert_array_equal(counts[channel], np.bincount(bins, None, 2 * top + 1))
        np.testing.assert_allclose(weights[channel], np.bincount(bins, squares, 2 * top + 1), 1e-6)
