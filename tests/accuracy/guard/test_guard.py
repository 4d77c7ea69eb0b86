"""The guard on made-up plans, whose noise is known. No model is run."""

import math
from dataclasses import replace

import onnx
import pytest

from trtq.accuracy.guard.costs import SparingCosts
from trtq.accuracy.guard.guard import Guard, MetricTarget
from trtq.accuracy.guard.search import fewest_needed
from trtq.accuracy.guard.sparing import Sparing
from trtq.errors import CheckError
from trtq.graph.ir import Graph
from trtq.plan.plan import Decision, Plan, ScaleGroup
from trtq.results import Accuracy, Agreement, OutputAccuracy
from trtq.targets.formats import INT8, QuantSpec

FLOAT_NOISE = 1e-6


def plan_of(pinned=(), **layers):
    """Each layer as (MACs, noise)."""
    decisions = {
        name: Decision(
            op="Conv",
            reason="",
            activations=QuantSpec(INT8),
            macs=macs,
            noise=noise,
            pinned=name in pinned,
        )
        for name, (macs, noise) in layers.items()
    }
    return Plan(model="", method="auto", remainder="fp16", layers=decisions)


def noise_of(plan):
    return FLOAT_NOISE + sum(plan.layers[name].noise for name in plan.quantized_layers)


def guard(floor_db=15.0, metric=None, noise=noise_of):
    def measure(plan, label, needs_db):
        figure = -10 * math.log10(noise(plan))
        output = OutputAccuracy(name="y", sqnr_db=figure, cosine=1, max_error=0)
        return Accuracy(sqnr_db=figure, outputs=(output,))

    return Guard(Graph(onnx.ModelProto(), 19), measure, floor_db, metric)


def sparing(each, *arguments):
    return Sparing(Graph(onnx.ModelProto(), 19), each.measure, *arguments)


def spared(each, plan, *arguments):
    return sparing(each, *arguments).by_measurement(each.measure(plan)).plan


def held(each, plan):
    return each.hold(each.measure(plan))


PLAN = plan_of(stem=(10, 0.01), body=(1000, 0.001), head=(500, 0.003))


def test_a_plan_that_meets_the_floor_is_left_alone():
    assert held(guard(18), PLAN).plan == PLAN


@pytest.mark.parametrize(("floor", "left"), [(20, ["body", "head"]), (25, ["body"]), (40, [])])
def test_layers_move_by_noise_per_work_until_the_floor_holds(floor, left):
    result = held(guard(floor), PLAN)
    assert result.plan.quantized_layers == left
    assert result.sqnr_db >= floor


def test_the_floor_itself_is_enough_when_nothing_has_the_margin():
    assert held(guard(59.9), PLAN).sqnr_db == pytest.approx(60)


def test_pinned_layers_stay_and_are_named_in_the_failure():
    plan = plan_of(["stem"], stem=(10, 0.01), body=(1000, 0.001))
    with pytest.raises(CheckError, match=r"'y' reaches 20\.0 dB.*1 layers that --include"):
        held(guard(30), plan)


def test_a_metric_is_held_beside_the_floor():
    metric = MetricTarget(lambda each: 1 - noise_of(each.plan), reference=1, max_drop=0.002)
    result = held(guard(metric=metric), PLAN)
    assert result.plan.quantized_layers == ["body"]
    assert result.accuracy.metric == pytest.approx(0.999, abs=1e-5)
    assert held(guard(40, metric), PLAN).plan.quantized_layers == []


def test_a_plan_is_not_picked_for_a_score_that_is_better_by_chance():
    """Moving `tiny` leaves the noise as it was, and happens to flip one sample."""
    plan = plan_of(tiny=(1, 1e-4), stem=(900, 0.01), body=(1000, 0.001))
    scores = {3: 0.9799, 2: 0.985, 1: 0.995, 0: 1.0}
    metric = MetricTarget(lambda each: scores[len(each.plan.quantized_layers)], 1, max_drop=0.02)
    assert "stem" not in held(guard(metric=metric), plan).plan.quantized_layers


def test_a_search_on_a_metric_takes_back_the_layers_that_do_not_move_it():
    plan = plan_of(**{f"loud{n}": (10, 0.002) for n in range(6)}, quiet=(10, 0.001))
    metric = MetricTarget(lambda each: float("quiet" not in each.plan.quantized_layers), 1, 0.1)
    assert len(held(guard(metric=metric), plan).plan.quantized_layers) == 6


@pytest.mark.parametrize(("count", "is_chance"), [(20, True), (2000, False)])
def test_nearly_all_layers_are_not_given_up_for_a_gain_within_the_noise(count, is_chance):
    def measure(plan, label, needs_db):
        agreement = Agreement(
            kind="boxes", value=0.9 if plan.quantized_layers else 0.99, count=count
        )
        return Accuracy(sqnr_db=-10 * math.log10(noise_of(plan)), agreement=agreement)

    metric = MetricTarget(lambda each: each.accuracy.agreement.value, 1, max_drop=0.02)
    each = Guard(Graph(onnx.ModelProto(), 19), measure, 15, metric)
    if is_chance:
        with pytest.raises(CheckError, match="gain nothing beyond the noise of 20 cases"):
            held(each, PLAN)
    else:
        assert held(each, PLAN).plan.quantized_layers == []


@pytest.mark.parametrize("harmed", [{7}, {40, 41, 42}, {3, 190}])
def test_the_nodes_that_fp16_harms_are_found_in_few_trials(harmed):
    trials = []

    def is_enough(nodes):
        trials.append(nodes)
        return harmed <= set(nodes)

    assert set(fewest_needed(range(200), is_enough)) == harmed
    assert len(trials) <= 32


def test_a_cheap_layer_is_spared_only_if_that_measures_better():
    assert spared(guard(), PLAN).quantized_layers == ["body", "head"]
    unmoved = guard(noise=lambda _: 0.014)
    assert spared(unmoved, PLAN) == PLAN


@pytest.mark.parametrize(
    ("start_db", "gain_db", "is_spared"),
    [(19, 0.8, False), (19, 1.3, True), (30, 1.3, False), (30, 2.5, True), (36, 2.5, False)],
)
def test_a_poorer_result_is_spared_a_layer_for_a_smaller_gain(start_db, gain_db, is_spared):
    before, after = 10 ** (-start_db / 10), 10 ** (-(start_db + gain_db) / 10)
    plan, each = plan_of(stem=(10, before - after), body=(1000, after)), guard()
    assert spared(each, plan).layers["stem"].spared == is_spared


@pytest.mark.parametrize(("unpredicted", "is_tried"), [(0.0, False), (0.01, True)])
def test_sparing_is_not_tried_if_it_could_not_gain_enough(unpredicted, is_tried):
    plan, measured = plan_of(stem=(10, 0.0005), body=(1000, 0.01)), []

    def noise(plan):
        measured.append(plan)
        return noise_of(plan) + unpredicted * ("stem" in plan.quantized_layers)

    each = guard(noise=noise)
    assert spared(each, plan).layers["stem"].spared == is_tried
    assert len(measured) == 1 + is_tried


@pytest.mark.parametrize(("peak", "amax"), [(2.0, 2.0), (2.9, 3.0)])
def test_ranges_are_widened_only_if_the_judged_samples_are_clipped(peak, amax):
    def noise(plan):
        return 1e-4 * plan.ranges["x"] ** 2 + 1e-2 * max(peak - plan.ranges["x"], 0) ** 2

    each = guard(noise=noise)
    plan = replace(plan_of(a=(1, 0)), groups=(ScaleGroup(("x",), 2.0),))
    assert each.loosen(each.measure(plan)).plan.ranges == {"x": amax}


def test_a_layer_whose_tensors_would_cost_many_conversions_is_not_spared():
    others = {f"other{index}": (1000, 1e-5) for index in range(40)}
    plan, each = plan_of(early=(10, 0.01), late=(10, 0.008), **others), guard(floor_db=0)
    costs = SparingCosts({"early": {"image": 0.1, "features": 0.2}, "late": {"vector": 0.01}})

    def names(*costs):
        layers = spared(each, plan, 0.0, *costs).layers
        return [name for name, decision in layers.items() if decision.spared]

    assert names() == ["early", "late"]
    assert names(costs) == ["late"]
    moved = guard(19).hold(each.measure(plan), costs).plan
    assert "early" in moved.quantized_layers and "late" not in moved.quantized_layers


def test_neighbours_in_float_share_their_conversions():
    costs = SparingCosts({"first": {"a": 0.25, "b": 0.5}, "second": {"b": 0.5, "c": 0.125}})
    assert costs.conversions(["first", "second"]) == 0.875


@pytest.mark.parametrize(("stem_macs", "is_spared"), [(5, True), (200, False)])
def test_a_cheap_layer_is_not_taken_back_at_a_great_loss(stem_macs, is_spared):
    """The predictions are 10 dB too gloomy, so trials decide. The floor needs only `second`."""
    plan = plan_of(stem=(stem_macs, 0.15), second=(400, 0.3), body=(1000, 0.02))

    def noise(plan):
        is_second = "second" in plan.quantized_layers
        return 0.04 + FLOAT_NOISE if is_second else noise_of(plan) / 10

    assert held(guard(noise=noise), plan).plan.layers["stem"].spared == is_spared


@pytest.mark.parametrize(
    ("stem", "body", "error", "simulations", "is_taken"),
    [
        (0.01, 0.002, 1, 1, True),
        (0.01, 0.002, 3, 1, False),  # the simulation does not bear the prediction out
        (0.01, 0.002, 0.3, 1, False),
        (0.003, 0.006, 1, 0, False),  # the gain is too near to what is needed
        (0.001, 0.0001, 1, 0, False),  # the plan may be good enough as it is
    ],
)
def test_only_the_spared_plan_is_simulated_where_sparing_plainly_pays(
    stem, body, error, simulations, is_taken
):
    plan, measured = plan_of(stem=(10, stem), body=(1000, body)), []

    def noise(plan):
        measured.append(plan.quantized_layers)
        return error * noise_of(plan)

    found = sparing(guard(noise=noise)).by_prediction(plan)
    assert measured == [["body"]] * simulations
    assert (found is not None) == is_taken
