"""A fusion as text, and its copies and pickles."""

import copy
import json
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import minifuser as mf
from minifuser.ir import encoding
from minifuser.ir.fusion import decoded, encoded
from minifuser.ir.reference import evaluate
from tests.support import build, randn
from tests.support.programs import EVERY_PRIMITIVE


def awkward(x, y, count):
    edges = mf.where(x > 0, math.inf, mf.copysign(y, -0.0)) + mf.where(x < -9, math.nan, True)
    return edges, mf.reshape((x + y)[1:, :count], [-1]), mf.layer_norm(x * y, [0]).output.to(torch.half)


AWKWARD = awkward, [randn(4, 6), randn(1, 6, seed=1), 3]
COPIERS = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


@pytest.mark.parametrize("program", [EVERY_PRIMITIVE, AWKWARD])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_the_same_graph(program, copier):
    fusion = build(*program)
    fusion.addOutput(fusion.inputs[0] * 2, (1, 0))
    fusion.aliasOutputToInput(fusion.inputs[0] + 1, fusion.inputs[0])
    twin = copier(fusion)
    assert str(twin) == str(fusion) and encoded(twin) == encoded(fusion)
    twin.addOutput(twin.inputs[0])
    assert len(twin.outputs) == len(fusion.outputs) + 1


def test_an_unpickled_fusion_with_broadcast_sizes_runs():
    fusion, inputs = build(*AWKWARD), AWKWARD[1]
    twin = pickle.loads(pickle.dumps(fusion))
    assert_close(evaluate(twin, inputs), evaluate(fusion, inputs))
    mf.FusionExecutorCache(twin).explain(inputs)


def test_values_that_are_deep_copied_with_a_fusion_belong_to_the_copy():
    fusion = build(*AWKWARD)
    doubled, twin = copy.deepcopy((fusion.outputs[1].value * 2, fusion))
    twin.addOutput(doubled)
    results = evaluate(twin, AWKWARD[1])
    assert_close(results[-1], results[1] * 2)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_deep_graph(copier):
    def chain(x):
        for _ in range(700):
            x = x + 1
        return x

    assert evaluate(copier(build(chain, [randn(2)])), [torch.zeros(2)])[0].tolist() == [700, 700]


def test_the_first_format_keeps_its_meaning():
    text = (
        '{"version":1,"atoms":["size0",["floordiv",{"size":[[1,0]]},2]],"values":['
        '["input",[],{"dtype":{"dtype":"float32"},"shape":[{"size":[[1,0]]}]}],'
        '["take_slice",[0],{"dim":0,"start":1,"length":{"size":[[1,1]]},"step":2}],'
        '["elementwise",[1,1],{"function":"mul"}]],"inputs":1,"outputs":[[2,null]],"updates":[]}'
    )
    assert evaluate(decoded(text), [torch.arange(6.0)])[0].tolist() == [1, 9, 25]


def test_text_that_cannot_be_read_is_refused():
    text = encoded(build(*AWKWARD))
    with pytest.raises(mf.GraphError, match=f"saved in format {encoding.VERSION + 1}.*upgrade minifuser"):
        decoded(json.dumps(json.loads(text) | {"version": encoding.VERSION + 1}))
    with pytest.raises(mf.GraphError, match="unknown primitive 'wrap_dim'"):
        decoded(text.replace('"reduce"', '"wrap_dim"'))
    with pytest.raises(mf.GraphError, match="not the text of a saved fusion"):
        decoded(text[:-9])


@pytest.mark.parametrize("copier", COPIERS[1:], ids=["deepcopy", "pickle"])
def test_a_value_that_is_copied_beside_its_fusion_stays_its_own(copier):
    inputs = [torch.ones(2, 3), torch.ones(3)]
    fusion = build(lambda x, y: x + y, inputs)
    twin, total = copier((fusion, fusion.outputs[0].value))
    twin.addOutput(mf.reshape(total * twin.inputs[1], [-1]))
    assert torch.equal(evaluate(twin, inputs)[1], torch.full([6], 2.0))
