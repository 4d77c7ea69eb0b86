"""A trial ends once its error so far is more than it may have on all samples."""

import pytest

from tests.nets import quantize, small_cnn
from trtq.accuracy.evaluate.judge import Judge, Lost
from trtq.accuracy.evaluate.measurement import Measurement

JUDGED = 16


@pytest.mark.parametrize(("short_db", "fewest", "most"), [(-0.01, 16, 16), (3, 7, 10), (20, 1, 1)])
def test_the_more_it_falls_short_the_sooner_it_ends(short_db, fewest, most, monkeypatch):
    small_cnn(runs=4 * JUDGED)
    simulate, add, trials, runs = Judge.simulate, Measurement.add, [], []

    def twice(judge, candidate, *given, **named):
        accuracy = simulate(judge, candidate, *given, **named)
        runs.clear()
        try:
            again = simulate(judge, candidate, needs_db=accuracy.sqnr_db + short_db)
        except Lost:
            again = None
        trials.append((len(runs), again == accuracy))
        return accuracy

    monkeypatch.setattr(Measurement, "add", lambda *x, **y: (runs.append(1), add(*x, **y)))
    monkeypatch.setattr(Judge, "simulate", twice)
    quantize()
    count, is_whole = trials[0]
    assert fewest <= count <= most
    assert is_whole == (count == JUDGED)
