"""The probe's tables against a count of each channel by itself, and the pass that fills them."""

import numpy as np
import pytest

import trtq
from tests.nets import Net
from trtq.accuracy.recover import probe, tables
from trtq.ort.session import Session

TOP = tables.BINS - 1


def counted(x, g, peaks):
    """[channel, signed bin], twice."""
    bins = (np.sign(x) * np.ceil(TOP * np.sqrt(np.abs(x) / peaks[:, None]))).astype(int) + TOP
    return [
        np.array([np.bincount(bins[:, c].ravel(), terms[:, c].ravel(), 2 * TOP + 1) for c in rows])
        for rows in [range(x.shape[1])]
        for terms in (np.ones_like(g), g**2)
    ]


def filled(runs, peaks):
    table = tables.GrowingTable(runs[0][0].shape)
    for x, g in runs:
        table.add(x, g, np.abs(x).max((0, 2), initial=0))
    return table.finished(peaks)


@pytest.mark.parametrize("shape", [(2, 3, 150), (3, 20, 7), (40, 5, 1), (2, 70, 1), (0, 3, 4)])
def test_tables_do_not_depend_on_chunks(shape, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK", 64)
    x, g = np.random.default_rng(0).uniform(-3.9, 3.9, (2, *shape)).astype(np.float32)
    peaks = np.full(shape[1], 4.0)  # a power of four, so that no fine bin is shared out
    for got, want in zip(filled([(x, g)], peaks), counted(x, g, peaks), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_a_table_is_the_same_whether_the_large_values_come_first_or_last(seed):
    rng = np.random.default_rng(seed)
    sizes = np.sort(10.0 ** rng.uniform(-6, 6, (5, 1, 6, 1)), axis=0)
    xs = (rng.standard_normal((5, 1, 6, 300)) * sizes).astype(np.float32)
    xs[0, :, 0] = 0
    runs = list(zip(xs, rng.standard_normal(xs.shape, np.float32), strict=True))
    peaks = np.abs(xs).max((0, 1, 3))
    rising, falling = filled(runs, peaks), filled(runs[::-1], peaks)
    np.testing.assert_array_equal(rising[0], falling[0])
    np.testing.assert_allclose(rising[1], falling[1], rtol=1e-4)


@pytest.mark.parametrize("unprobed", [1.0, 1.3, 9.0])
def test_shared_out_bins_keep_every_value_near_its_place(unprobed):
    x, g = np.random.default_rng(1).standard_normal((2, 1, 8, 20_000), np.float32)
    x *= 1.2 ** np.arange(8, dtype=np.float32)[:, None]
    peaks = np.abs(x).max((0, 2)) * unprobed
    for got, want in zip(filled([(x, g)], peaks), counted(x, g, peaks), strict=True):
        np.testing.assert_allclose(got.sum(1), want.sum(1), rtol=1e-4)
        assert np.abs((got - want).cumsum(1)).max() < 0.015 * want.sum(1).min()
        assert (got[:, 0] + got[:, -1] > 0).all() == (unprobed == 1)


def test_a_gradient_that_is_not_finite_spoils_no_other():
    x, g = np.full((2, 1, 1, 4), 1, np.float32)
    g[..., :2] = np.nan, np.inf
    counts, weights = filled([(x, g)], np.ones(1))
    assert (counts.sum(), weights.sum()) == (4, 2)


def test_thinned_slopes_are_those_of_the_thinned_values(monkeypatch):

    net, seen = Net(runs=4), []
    x = net.input("x", (1, 4, 61, 61))
    net.save(net.op("Relu", net.op("Add", net.conv(x, 4, 4, size=1), x)))
    add = tables.GrowingTable.add
    monkeypatch.setattr(
        tables.GrowingTable, "add", lambda *given: (seen.append(given[1:3]), add(*given))
    )
    trtq.quantize("model.onnx", calib=net.data)
    thinned = [(x.copy(), g.copy()) for x, g in seen]
    seen.clear()
    monkeypatch.setattr(probe, "_STRIDES", ())
    trtq.quantize("model.onnx", calib=net.data, cache_dir="other")
    assert len(thinned) == len(seen) == 4
    for position, (some, whole) in enumerate(zip(thinned, seen, strict=True)):
        np.testing.assert_allclose(some, np.array(whole)[..., position % 7 :: 7], atol=1e-7)


@pytest.mark.parametrize("runs", [20, 60])
def test_the_float_model_runs_once_on_each_sample(runs, monkeypatch):
    net, calls = Net(runs=runs), []
    net.save(net.block(net.block(net.input())))
    create, call = Session.__init__, Session.__call__

    def created(self, graph, *given, **named):
        self.is_float = named.get("fuse", False)
        create(self, graph, *given, **named)

    monkeypatch.setattr(Session, "__init__", created)
    monkeypatch.setattr(Session, "__call__", lambda s, x: (calls.append(s.is_float), call(s, x))[1])
    monkeypatch.setattr("trtq.accuracy.evaluate.gradient.gradient_workers", lambda *_: 1)
    trtq.quantize("model.onnx", calib=net.data)
    assert runs <= sum(calls) <= runs + 1  # one may be under way when the probe has had enough
