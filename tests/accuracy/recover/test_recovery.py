"""Smoothing, bias correction, sparing and the guard."""

from pathlib import Path

import numpy as np
import pytest

import trtq
from tests.nets import IMAGE, TOKENS, Net, Result, quantize, small_cnn, worst_sqnr
from trtq.accuracy.guard.search import fewest_to_move
from trtq.accuracy.recover.noise import WeightNoise
from trtq.accuracy.recover.recovery import TECHNIQUES
from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.passes.normalize.load import load_standard, simplify
from trtq.plan.edits import scale_inputs
from trtq.store.plan_file import read_plan

SIZES = np.geomspace(0.004, 1, 16)


def uneven(net, x):
    """Channels that differ 250-fold in size, and that `evened` makes matter alike."""
    return net.conv(x, weight=net.weight(16, 16, 3, 3) * SIZES[:, None, None, None])


def evened(net, x):
    return net.conv(x, weight=net.weight(16, 1, 3, 3) / SIZES[:, None, None, None], group=16)


def gate(net, x):
    return net.op("Mul", x, net.op("HardSigmoid", net.conv(net.op("GlobalAveragePool", x), size=1)))


BETWEEN = {  # and how many Mul nodes smoothing may add
    "relu": (lambda n, x: n.op("Relu", x), 0),
    "relu6": (lambda n, x: n.op("Clip", x, 0.0, 6.0), 0),
    "batch norm": (
        lambda n, x: n.op(
            "BatchNormalization", n.op("Relu", x), *np.float32([[1], [0], [0], [1]]).repeat(16, 1)
        ),
        0,
    ),
    "pool": (lambda n, x: n.op("MaxPool", n.op("LeakyRelu", x), kernel_shape=[2, 2]), 0),
    "scalar affine": (lambda n, x: n.op("Add", n.op("Mul", n.op("HardSwish", x), 1.5), 0.001), 0),
    "written-out hard-swish": (
        lambda n, x: n.op("Div", n.op("Mul", x, n.op("Clip", n.op("Add", x, 3.0), 0.0, 6.0)), 6.0),
        0,
    ),
    "squeeze and excite": (lambda n, x: gate(n, n.op("Relu", x)), 0),
    "hard-swish": (lambda n, x: n.op("HardSwish", x), 1),
    "swish": (lambda n, x: n.op("Mul", x, n.op("Sigmoid", x)), 1),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_smoothing_wins_accuracy_and_keeps_the_function(name):
    make, added = BETWEEN[name]
    net = Net(runs=24, spread=1)
    net.save(evened(net, make(net, uneven(net, net.input()))))
    unseen = {"x": net.normal(8, 16, 8, 8)}
    quantize(output="fast.onnx", fast=True)
    quantize(save_plan="plan.json", min_sqnr=0)
    assert worst_sqnr(data=unseen) > worst_sqnr(result="fast.onnx", data=unseen) + 10
    assert Result().ops.count("Mul") == Result("fast.onnx").ops.count("Mul") + added
    assert len(Result().int8) == 2
    source = open_model(Path("model.onnx"))
    graph = simplify(load_standard(source))
    scale_inputs(graph, read_plan(Path("plan.json"), source).recovery)
    save_graph(graph, Path("smoothed.onnx"))
    assert worst_sqnr(result="smoothed.onnx") > (45 if name == "relu6" else 100)


def test_no_node_comes_between_a_convolution_and_its_q():
    net = Net(runs=24, spread=1)
    pinned = net.op("Relu", uneven(net, net.input()))
    net.save(evened(net, pinned), pinned)
    quantize(min_sqnr=0)
    assert "Mul" not in Result().ops


def test_a_norms_outlier_channels_are_smoothed_into_it():
    net, gain = Net(runs=24, spread=1), np.where(np.arange(32) % 16, 1, 60.0)
    x = net.op("LayerNormalization", net.input("x", TOKENS), gain, np.zeros(32))
    net.save(net.op("MatMul", x, net.weight(32, 32, axis=1) / gain[:, None]))
    quantize(output="fast.onnx", fast=True)
    quantize(min_sqnr=0)
    assert worst_sqnr() > worst_sqnr(result="fast.onnx") + 8
    assert "Mul" not in Result().ops


def test_bias_correction_removes_the_shift_of_rounded_weights():
    net = Net(runs=24, spread=1)
    weight = net.weight(16, 64, 1, 1)
    weight[:, 0] = 20  # coarse steps, on a channel that carries nothing
    data = 1 + 0.1 * net.normal(24, 64, 4, 4)
    data[:, 0] = 0
    net.save(net.conv(net.input("x", (1, 64, 4, 4), data), 64, size=1, weight=weight))
    quantize(output="fast.onnx", fast=True)
    assert quantize(min_sqnr=0).calibration.recovery == ("biases corrected: 1",)
    assert worst_sqnr() > worst_sqnr(result="fast.onnx") + 10


@pytest.mark.parametrize("smooth_input", [True, False])
def test_weights_are_re_rounded_only_where_inputs_are_correlated(smooth_input):
    net = Net(runs=24, spread=1)
    data = net.normal(24, 16, 12, 12)
    if smooth_input:
        data = net.normal(24, 16, 1, 1) + 0.05 * data
    weight = net.weight(16, 16, 3, 3)
    weight[:, 0, 0, 0], data[:, 0] = 3, 0  # coarse steps, so that rounding is the main error
    net.save(net.conv(net.input("x", (1, 16, 12, 12), data), weight=weight, pads=[0] * 4))
    quantize(output="fast.onnx", fast=True)
    report = quantize(min_sqnr=0)
    assert ("weights re-rounded: 1" in report.calibration.recovery) == smooth_input
    assert worst_sqnr() > worst_sqnr(result="fast.onnx") + (6 if smooth_input else -0.5)


def test_a_pruned_weight_keeps_its_zeros():
    net = Net(runs=32, spread=1)
    smooth = net.normal(32, 1, 1, 1) + 0.05 * net.normal(32, *IMAGE[1:])
    weight = net.weight(16, 16, 3, 3)
    weight[:, ::2] = 0
    net.save(net.conv(net.input(data=smooth), weight=weight, name="pruned"))
    quantize()
    result = Result()
    assert not result.constants[result.dq("pruned", 1).input[0]][:, ::2].any()


def test_auto_clips_outliers_that_nothing_downstream_reads():
    net = Net(runs=24, spread=1)
    weight, data = net.weight(16, 16, 3, 3), net.normal(24, 16, 8, 8)
    weight[:, 0], data[:, 0] = 0, 100 * data[:, 0]
    net.save(net.conv(net.input("x", IMAGE, data), weight=weight))
    quantize(output="mse.onnx", method="mse", min_sqnr=-99)
    quantize()
    assert Result().int8
    assert worst_sqnr() > worst_sqnr(result="mse.onnx") + 20


def with_one_guilty_layer(outliers):
    """A cheap layer whose input, the model's own, has a range that no recovery can even out."""
    net = Net(runs=24, spread=1)
    weight, data = net.weight(16, 4, 1, 1), net.normal(24, 4, 8, 8)
    weight[:, 0], data[:, 0] = weight[:, 0] / outliers, outliers * data[:, 0]
    x = net.block(net.input("x", (1, 4, 8, 8), data), 4, size=1, weight=weight, name="guilty")
    net.save(net.conv(net.block(x, name="second"), name="third"))


def test_a_cheap_harmful_layer_is_spared_and_include_takes_it_back():
    with_one_guilty_layer(8)
    report = quantize()
    assert [layer.name for layer in report.layers if layer.spared] == ["guilty"]
    assert min(report.layers, key=lambda layer: layer.sqnr_db).name == "guilty"
    assert report.accuracy.held_out
    assert report.accuracy.sqnr_db == pytest.approx(worst_sqnr(), abs=1)
    included = quantize(include="guilty")
    assert len(Result().int8) == 3
    assert included.accuracy.sqnr_db < report.accuracy.sqnr_db - 3


def test_the_guard_moves_layers_until_the_target_holds():
    small_cnn(runs=24)
    target = quantize().accuracy.sqnr_low_db + 0.5
    report = quantize(min_sqnr=target)
    assert report.accuracy.sqnr_low_db >= target
    assert 0 < len(Result().int8) < 3
    quantize(output="again.onnx", calib=None)
    assert Path("again.onnx").read_bytes() == Path("int8.onnx").read_bytes()


def test_a_target_that_needs_all_layers_in_float_says_so():
    small_cnn()
    assert any("no layer is in INT8" in warning for warning in quantize(min_sqnr=52).warnings)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"min_sqnr": 150}, "remainder fp32"), ({"min_sqnr": 50, "include": "*"}, "--include")],
)
def test_an_unreachable_target_leaves_nothing(options, words):
    small_cnn()
    with pytest.raises(trtq.CheckError, match=words):
        trtq.build("model.onnx", int8=True, calib="calib.npz", **options)
    assert sorted(path.name for path in Path().iterdir()) == ["calib.npz", "model.onnx"]


METRIC = """
import numpy as np

seen = []

def evaluate(run):
    (y,) = run({"x": np.load("calib.npz")["x"][:1].astype(float)}).values()
    seen.append(y)
    return 1 - float(np.abs(y - seen[0]).mean())
"""


def test_the_users_metric_steers_the_search():
    small_cnn()
    Path("metric.py").write_text(METRIC)
    loose = quantize(metric="metric.py", max_drop=1)
    assert len(Result().int8) == 3
    allowed = (1 - loose.accuracy.metric) / 2
    strict = quantize(metric="metric.py", max_drop=allowed)
    assert strict.accuracy.float_metric - strict.accuracy.metric <= allowed
    assert len(Result().int8) < 3
    with pytest.raises(trtq.CheckError, match="max-drop"):
        quantize(metric="metric.py", max_drop=0)
    with pytest.raises(trtq.InputError, match="ZeroDivisionError"):
        quantize(metric=lambda run: 1 / 0, max_drop=1)


@pytest.mark.parametrize("misled", [False, True])
def test_a_deep_model_needs_few_trials(misled):
    true = np.geomspace(1, 1e-4, 5000)
    trials = []

    def shortfall(count):
        trials.append(count)
        return 10 * np.log10(true[count:].sum() + 1e-12) - 10

    noises = [1.0] * 5000 if misled else list(true)
    count = fewest_to_move(noises, [1 / 5000] * 5000, shortfall, shortfall(0))
    assert -1 < shortfall(count) <= 0
    assert len(trials) <= (13 if misled else 4)


@pytest.mark.parametrize(("work", "expected"), [(0.001, [206, 208]), (0.2, [206, 208, 207])])
def test_only_a_heavy_layer_is_worth_one_more_trial_in_a_deep_model(work, expected):
    works, trials = [0.0008] * 1000, []
    works[207] = work

    def shortfall(count):
        trials.append(count)
        return -1.0 if count >= 207 else 0.01

    assert fewest_to_move([1.0] * 1000, works, shortfall, 1.0) == expected[-1]
    assert trials == expected


FOR_INT8 = [
    each for each in TECHNIQUES if each.name not in ("range_search", "token_scales", "rotation")
]


@pytest.mark.parametrize("technique", FOR_INT8, ids=lambda technique: technique.name)
def test_each_technique_can_be_switched_off_alone(technique, monkeypatch):
    net = Net(runs=24, spread=1)
    data = 1 + net.normal(24, 16, 1, 1) + 0.05 * net.normal(24, 16, 8, 8)
    x = evened(net, net.op("Relu", uneven(net, net.input("x", IMAGE, data))))
    net.save(net.conv(net.op("Relu", x), size=1))

    def used(report):
        return {note.partition(":")[0] for note in report.calibration.recovery}

    everything = {each.summary for each in FOR_INT8}
    assert used(quantize(min_sqnr=0, include="Conv")) == everything
    monkeypatch.setenv("TRTQ_DISABLE", technique.name)
    assert used(quantize(min_sqnr=0, include="Conv")) == everything - {technique.summary}
    monkeypatch.setenv("TRTQ_DISABLE", "smothing")
    with pytest.raises(trtq.InputError, match="not one of shifting, smoothing"):
        quantize()


def test_the_guard_moves_the_layers_of_the_output_that_misses_the_floor():
    net = Net(runs=32, spread=1)
    x = net.input("x", TOKENS)
    shared = net.linear(net.linear(x, name="shared0"), name="shared1")
    many = [net.op("Mul", shared, 1.0 + index) for index in range(8)]
    for index in range(5):
        x = net.linear(x, name=f"deep{index}")
    net.save(*many, x)
    report = quantize(min_sqnr=quantize().accuracy.sqnr_low_db + 0.5, static_scales=True)
    moved = [layer.name for layer in report.layers if layer.spared]
    assert moved and all(name.startswith("deep") for name in moved)
    noises = [layer.sqnr_db for layer in report.layers]
    assert noises == [layer.sqnr_db for layer in quantize(static_scales=True).layers]


def test_a_few_outputs_tell_a_wide_layers_weight_noise(monkeypatch):
    net, ratios, some = Net(), [], WeightNoise.of_some_outputs
    x = net.input(shape=(1, 8, 64), data=net.normal(8, 8, 64) * np.geomspace(1, 30, 64, dtype="f"))
    net.save(net.linear(net.op("Relu", net.linear(net.linear(x, 64, 64), 64, 1024)), 1024, 32))

    def compared(noise):
        estimate, gains = some(noise), np.geomspace(1, 8, noise.magnitudes.shape[2])
        if estimate is not noise:
            assert estimate.magnitudes.shape[1] <= 128
            ratios.append(estimate.total(gains) / noise.total(gains))
        return estimate

    monkeypatch.setattr(WeightNoise, "of_some_outputs", compared)
    quantize()
    assert ratios == [pytest.approx(1, abs=0.1)]
