"""From a graph to a plan, and from that to what follows on a target. No command is run."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.nets import Net, Result, worst_sqnr
from trtq.errors import InputError
from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.passes.lower.lowering import lower
from trtq.passes.normalize.load import load_standard, simplify
from trtq.plan.complete import complete
from trtq.plan.moves import to_float
from trtq.plan.overrides import Changes, amended
from trtq.plan.placement import candidate_edges, default_decisions, edge_tensors, residual_adds
from trtq.plan.plan import Adjustment, Edit, EditKind, Plan, ScaleGroup
from trtq.plan.scales import needs_fp32, rounded_weight, weight_scales
from trtq.targets.formats import FP8, INT4, INT8, QuantSpec
from trtq.targets.target import TRT8, TRT10


def planned(path="model.onnx", format=INT8, amax=5.0):
    graph = simplify(load_standard(open_model(path)))
    layers = default_decisions(graph, format)
    tensors = edge_tensors(candidate_edges(graph, layers))
    return graph, Plan(
        model="",
        method="max",
        remainder="fp16",
        format=format,
        layers=layers,
        groups=tuple(ScaleGroup((name,), amax) for name in tensors),
        residuals=residual_adds(graph, layers),
    )


def decoder():
    net = Net()
    x = net.block(net.op("Mul", net.input(), 0.5, name="scale"), name="first", out="skip")
    x = net.op("Add", net.conv(x, name="second"), x, name="add")
    return net.save(net.up(x, name="up"))


def shift(layer):
    return Adjustment("any", (Edit(EditKind.SHIFT_OUTPUT, layer, np.ones(16, np.float32)),), layer)


def test_a_decision_has_a_spec_for_each_operand():
    _, plan = planned(decoder())
    assert plan.layers["first"].activations == QuantSpec(INT8)
    assert [plan.layers[name].weight.axis for name in ("first", "up")] == [0, 1]
    assert plan.residuals == ("add",)


def test_a_residual_add_follows_its_convolution():
    graph, plan = planned(decoder())
    excluded = amended(graph, plan, Changes(exclude=("second",)))
    assert (excluded.quantized_layers, excluded.residuals) == (["first", "up"], ())
    assert amended(graph, excluded, Changes(include=("sec*",))).residuals == ("add",)


def test_the_target_decides_granularity_recovery_and_types():
    graph, plan = planned(decoder())
    plan = replace(plan, recovery=(shift("first"), shift("up")))
    new, old = complete(graph, plan, TRT10), complete(graph, plan, TRT8)
    assert (new.weight_pairs[-1].scale.shape, old.weight_pairs[-1].scale.shape) == ((16,), ())
    assert [[each.layer for each in p.recovery] for p in (new, old)] == [["first", "up"], ["first"]]
    assert complete(graph, to_float(graph, plan, {"first": "why"}), TRT10).recovery[0].layer == "up"
    assert new.fp16 >= {"first", "add", "up"} and not old.fp16


def test_every_float_node_has_a_type_and_fp32_a_reason():
    graph, plan = planned(decoder())
    groups = tuple(replace(g, amax=1e6) if g.tensors == ("skip",) else g for g in plan.groups)
    completed = complete(graph, replace(plan, groups=groups), TRT10)
    assert completed.fp16 | completed.fp32.keys() == set(graph.by_name())
    assert completed.fp32 == {
        "scale": "it comes before the first weight",
        "second": "FP16 cannot hold the range of its input",
        "add": "FP16 cannot hold the range of its input",
    }
    save_graph(lower(graph, completed), decoder().with_name("int8.onnx"))
    assert {
        name for name in graph.by_name() if Result().type_of(name) == np.float16
    } == completed.fp16


@pytest.mark.parametrize(("size", "wide"), [(1.0, False), (1e-4, True), (1e8, True)])
def test_weight_scales_are_exact_in_fp16_unless_that_costs_precision(size, wide):
    weight = np.float32(size) * np.random.default_rng(0).standard_normal((4, 9), np.float32)
    weight[2] *= 1e-9  # a dead channel decides nothing
    scales = weight_scales(weight, QuantSpec(INT8, 0))
    assert needs_fp32(scales) == wide
    live = np.abs(weight).max(1)[[0, 1, 3]] / 127
    assert scales[[0, 1, 3]] == pytest.approx(live, rel=1e-6 if wide else 1e-3)
    assert wide or np.array_equal(scales, scales.astype(np.float16))


@pytest.mark.parametrize(("format", "pairs", "least_db"), [(FP8, 2, 25), (INT4, 1, 15)], ids=str)
def test_planning_and_lowering_need_only_a_formats_definition(format, pairs, least_db):
    net = Net()
    path = net.save(net.linear(net.input("x", (2, 8, 128)), 128, name="layer"))
    graph, plan = planned(path, format)
    with pytest.raises(InputError, match="cannot run 'layer'"):
        complete(graph, plan, TRT8)
    completed = complete(graph, replace(plan, remainder="fp32"), TRT10)
    save_graph(lower(graph, completed), path.with_name("int8.onnx"))
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert Result().ops.count("DequantizeLinear") == pairs
    assert least_db < worst_sqnr() < least_db + 8
    (pair,), weight = completed.weight_pairs, graph.by_name()["layer"].inputs[1].values
    error = rounded_weight(weight, pair.spec, pair.scale) - weight
    expected = format.rms_error(np.abs(weight), pair.spec.broadcast(pair.scale, 2))
    assert np.square(error).sum() == pytest.approx(np.square(expected).sum(), rel=0.3)
