from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorsmith.errors import InputError
from tensorsmith.serving.joining import BASE_MODEL, Joiner
from tensorsmith.signature import Axis, Signature, TensorSpec
from tensorsmith.synthetic import synthetic_batch

KINDS = [{}, {"last_offset": True}, {"lengths": True}]


def signature_of(kind):
    inputs = (
        TensorSpec("steps", "float32", ("length", "batch"), 1),
        TensorSpec("ids", "int64", ("n",), None, (0, 99), smallest_table=100, offsets="cuts"),
        TensorSpec("cuts", "int8", ("bags",), 0, **kind),
        TensorSpec("heat", "float32", (1,)),
    )
    axes = {"batch": Axis(1, 2, 12), "length": Axis(1, 2, 9), "n": Axis(0, 4, 500), "bags": Axis(1, 2, 13)}
    return Signature(inputs, (TensorSpec("y", "float32", (2, "batch"), 1),), axes, independent_rows=True)


class Model:
    def __init__(self, signature):
        self.signature, self.calls = signature, []

    def run(self, batch, adapters=None):
        batch, spec = self.signature.conform(batch), self.signature.input("cuts")
        self.calls.append(adapters)
        cuts = batch["cuts"].astype(int)
        starts = np.cumsum(cuts) - cuts if spec.lengths else cuts[:-1] if spec.last_offset else cuts
        bags = [bag.sum() for bag in np.split(batch["ids"], starts[1:])]
        names = adapters if isinstance(adapters, list) else [adapters] * len(bags)
        return {
            "y": np.stack(
                [batch["steps"].sum(0) * batch["heat"], np.add(bags, [len(x or "") for x in names])]
            )
        }


def request_of(signature, rows, ids, length=2, heat=1, seed=0):
    batch = synthetic_batch(signature, {"batch": rows, "n": ids, "length": length}, seed)
    return batch | {"heat": np.float32([heat])}


def answer_all(joiner, model, requests):
    waiting, answers = dict(enumerate(requests)), {}
    while waiting:
        taken = [list(waiting)[place] for place in joiner.take(list(waiting.values()))]
        answers |= zip(taken, joiner.run(model.run, [waiting.pop(each) for each in taken]), strict=True)
    return [answers[place] for place in range(len(requests))]


REQUESTS = st.tuples(
    st.integers(1, 14),
    st.integers(0, 70),
    st.sampled_from([2, 3]),
    st.sampled_from([1, 2]),
    st.sampled_from([None, "a", "bb"]),
    st.sampled_from([0, 0, 0, 1, -1, 60]),
    st.integers(0, 13),
)


@given(st.sampled_from(KINDS), st.lists(REQUESTS, min_size=2, max_size=8))
def test_each_request_gets_what_it_would_get_alone(kind, drawn):
    model = Model(signature := signature_of(kind))
    joiner, requests = Joiner(signature), []
    for seed, (rows, ids, length, heat, adapter, error, place) in enumerate(drawn):
        batch = request_of(signature, rows, ids, length, heat, seed)
        batch["cuts"][place % len(batch["cuts"]) :][:1] += np.int8(error)
        requests.append(joiner.admit(batch, adapter))
    for request, answer in zip(requests, answer_all(joiner, model, requests), strict=True):
        try:
            expected = model.run(request.batch, request.adapter)
        except InputError as error:
            assert str(answer) == str(error)
        else:
            np.testing.assert_allclose(answer["y"], expected["y"], rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_what_can_be_joined_runs_once(kind):
    signature = signature_of(kind)
    adapters = [None, "a", None, BASE_MODEL]
    for joiner, calls in [
        (Joiner(signature), [[None, "a", None, None]]),
        (Joiner(signature, most_rows=3), [[None, "a", None], [None]]),
        (Joiner(signature, routed=True), [None, ["a", None]]),
        (Joiner(replace(signature, independent_rows=False)), [None, "a", None, [None]]),
    ]:
        model = Model(signature)
        answer_all(joiner, model, [joiner.admit(request_of(signature, 1, 3), each) for each in adapters])
        assert model.calls == calls


@pytest.mark.parametrize("most_rows", [None, 2])
def test_no_part_of_a_large_request_is_below_the_lowest_size(most_rows):
    specs = (TensorSpec("x", "int64", ("batch",), 0),)
    signature = Signature(specs, specs, {"batch": Axis(2, 2, 8, lowest=2)}, independent_rows=True)
    joiner = Joiner(signature, most_rows=most_rows)
    for rows in range(2, 20):
        request = joiner.admit({"x": np.arange(rows)})
        (found,) = joiner.run(lambda batch, _: signature.conform(batch), [request])
        assert found["x"].tolist() == list(range(rows))
