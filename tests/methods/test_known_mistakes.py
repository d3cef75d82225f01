"""Mistakes that RTRL and BPTT invite, each against numbers worked by hand."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rtlr

pytestmark = pytest.mark.parametrize("method", [rtlr.RTRL(1), rtlr.RTRL(2), rtlr.BPTT(4)], ids=repr)


def scalar_network(weights, **activations):
    layers = {name: rtlr.Dense(1, f, bias=False) for name, f in activations.items()}
    net = rtlr.Network({"x": rtlr.Input(1), **layers}, list(map(tuple, weights)))
    matrices = {tuple(pair): jnp.array([[value]]) for pair, value in weights.items()}
    return net, rtlr.Params(matrices, {}, {name: {} for name in layers})


def slopes_of_last_output(method, net, params, xs, resets=None):
    trace = method.init(net, params)
    for x, reset in zip(xs, resets or [False] * len(xs), strict=True):
        trace, _ = method.step(net, params, trace, jnp.array([x]), reset)
    grads = method.gradient(net, trace, jnp.ones(1))
    return {"".join(pair): grad.item() for pair, grad in grads.weights.items()}


def test_a_backward_connection_is_fed_the_previous_value(method):
    # y = 2, then 2*3 + 0.5*2 = 7. The feedback weight met the 2, not the 7.
    net, params = scalar_network({"xy": 2.0, "yy": 0.5}, y="identity")
    assert slopes_of_last_output(method, net, params, [1.0, 3.0]) == {"xy": 3.5, "yy": 2.0}


def test_p_values_are_not_overwritten_while_the_step_reads_them(method):
    # y reads h one step back, so it needs dh/dw as it was (1 + 0.5*1), not as it is (1.75).
    _, params = scalar_network({"xh": 1.0, "hh": 0.5, "hy": 2.0}, h="identity", y="identity")
    net = rtlr.Network(
        {"x": rtlr.Input(1), "h": rtlr.Dense(1, bias=False), "y": rtlr.Dense(1, bias=False)},
        [("x", "h"), ("h", "h"), rtlr.Connection("h", "y", delays=(1,))],
    )
    assert slopes_of_last_output(method, net, params, [1.0] * 3)["xh"] == 3.0


def test_error_enters_the_output_layer_through_its_feedback(method):
    # With x = 1, 0: y = b*c*b*a, so dy/db = 2*a*b*c. Half of that is the path through y before.
    net, params = scalar_network({"xh": 2.0, "hy": 3.0, "yh": 0.5}, h="identity", y="identity")
    assert slopes_of_last_output(method, net, params, [1.0, 0.0]) == {"xh": 4.5, "hy": 6, "yh": 18}


def test_the_slope_is_taken_at_the_net_value(method):
    net, params = scalar_network({"xy": 2.0}, y=rtlr.Elliott(1.5))
    assert slopes_of_last_output(method, net, params, [1.0])["xy"] == pytest.approx(1.5 / 16)


def test_a_clipped_unit_has_no_slope(method):
    net, params = scalar_network({"xy": 1.0}, y=rtlr.ClippedLinear(2.0))
    slopes = [slopes_of_last_output(method, net, params, [x])["xy"] for x in (0.75, 1.25, -3.0)]
    assert slopes == [1.5, 0, 0]


def test_a_zero_gradient_replaces_the_last_one(method):
    net, params = scalar_network({"xy": 1.0}, y="identity")
    learner = rtlr.Learner(net, method, optax.sgd(0.25), update_every=4)
    state, _ = learner.run(learner.init(params), np.ones((4, 1)), np.full((4, 1), 3.0))
    assert state.params.weights["x", "y"].item() == 2.0
    state, _ = learner.run(state, np.ones((4, 1)), np.full((4, 1), 2.0))
    assert state.params.weights["x", "y"].item() == 2.0


def test_a_reset_acts_before_its_own_step(method):
    net, params = scalar_network({"xy": 2.0, "yy": 0.5}, y="identity")
    xs, resets = [9.0, 9.0, 1.0, 3.0], [False, False, True, False]
    assert slopes_of_last_output(method, net, params, xs, resets) == {"xy": 3.5, "yy": 2.0}
