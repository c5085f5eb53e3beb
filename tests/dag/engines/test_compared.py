"""An engine that is held to the trusted one. Both are stand-ins, so that one can be wrong at chosen sizes."""

import numpy as np
import pytest

from dag.engines import compared
from dag.engines.compared import ComparedPart
from shared.errors import LayerFailed
from shared.messages import Engine


class Doubling:
    def __init__(self, name, fault=None):
        self.name, self.fault, self.runs = name, fault, 0

    def engine_for(self, shapes):
        return Engine(self.name)

    def __call__(self, inputs, shapes):
        self.runs += 1
        return [self.fault(x) if self.fault and len(x) == 3 else x * 2 for x in inputs]


def refuse(x):
    raise LayerFailed("no kernel for this size")


def held(fault=None):
    other, trusted = Doubling("other", fault), Doubling("trusted")
    return ComparedPart(lambda _: other, lambda _: trusted, "float32", [(1,)]), trusted


def run(part, length, value=1.0):
    (made,) = part([np.full(length, value, np.float32)], [(length,)])
    np.testing.assert_array_equal(made, np.full(length, 2 * value))
    return part.engine_for([(length,)]).backend


@pytest.mark.parametrize("fault", [lambda x: x * 2.01, lambda x: x[:1] * 2, lambda x: x[::-1] * 2, refuse])
def test_the_trusted_engine_answers_only_the_sizes_that_differ(fault):
    part, _ = held(fault)
    assert run(part, 3, 0.0) == "trusted" and run(part, 4, np.nan) == "other"
    assert [run(part, length) for length in (1, 3, 4)] == ["other", "trusted", "other"]


def test_a_size_is_compared_once_until_newer_ones_push_it_out(monkeypatch):
    monkeypatch.setattr(compared, "_KEPT_SIZES", 4)
    part, trusted = held()
    for length in (2, 3, 4, 5) * 3:
        run(part, length)
    assert trusted.runs == 4
    for length in (6, 2):
        run(part, length)
    assert trusted.runs == 6
