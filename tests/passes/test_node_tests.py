"""A sample of ONNX's node tests, through the script that runs them all."""

import importlib
import random
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPTS)
        return importlib.import_module("node_tests")


@pytest.fixture(scope="module")
def cases(script):
    return script.node_tests()


def test_a_sample_is_right_or_refused_on_each_target(script, cases):
    sample = random.Random(0).sample([each for each in cases if "expanded" not in each.name], 40)
    sample += [each for each in cases if each.name in ("sce_mean_3d", "bernoulli", "add_uint8")]
    outcomes = list(script.outcomes(sample, script.TARGETS))
    assert [each for each in outcomes if each.verdict not in script.SOUND] == []
    assert sum(each.verdict == "right" for each in outcomes) > len(outcomes) / 2


def test_another_function_is_found_wrong(script, cases):
    by_name = {each.name: each for each in cases}
    other = by_name["neg"].model
    with pytest.raises(script.Verdict, match="wrong"):
        script.require_the_results(other, by_name["abs"])
