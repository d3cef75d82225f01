"""Builds the same network, weights and data for rtlr and for the reference."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import rtlr
from tests import reference

ACTIVATIONS = {"elliott": rtlr.Elliott(), "clipped": rtlr.ClippedLinear(1.5), "sin": jnp.sin}


def build(spec):
    layers = {}
    for name, options in spec[0].items():
        options = {key: value for key, value in options.items() if key != "shape"}
        kind = getattr(rtlr, options.pop("kind", "Dense" if layers else "Input"))
        if "activation" in options:
            options["activation"] = ACTIVATIONS.get(options["activation"], options["activation"])
        layers[name] = kind(**options)
    return rtlr.Network(layers, [rtlr.Connection(*pair, **kw) for pair, kw in spec[1].items()])


def simple(units=4, inputs=2, outputs=2, extra=(), **hidden):
    return rtlr.Network(
        {
            "x": rtlr.Input(inputs),
            "h": rtlr.Dense(units, **{"activation": "tanh", **hidden}),
            "y": rtlr.Dense(outputs),
        },
        [("x", "h"), ("h", "h"), ("h", "y"), *extra],
    )


def random_params(net, seed=0, scale=0.3):
    """Float64 parameters with no zeros among them, so that no unit sits on a kink."""
    rng = np.random.default_rng(seed)
    params = net.init(jax.random.key(seed), jnp.float64)
    moved = jax.tree.map(
        lambda p: 0.6 * np.asarray(p) + scale * rng.uniform(-1, 1, p.shape), params
    )
    return jax.tree.map(jnp.asarray, moved).replace(statistics=params.statistics)


def random_data(net, streams=2, length=12, loss="mse", seed=0):
    """Inputs, targets with gaps, and resets."""
    rng = np.random.default_rng(seed)
    graph = net._graph
    xs = rng.normal(size=(streams, length, *graph.shapes[graph.input]))
    outputs = graph.shapes[graph.output]
    if loss == "mse":
        ys = rng.normal(size=(streams, length, *outputs))
        ys[rng.random(ys.shape) < 0.25] = np.nan
        ys[:, length // 2] = np.nan
    else:
        ys = rng.integers(-1, outputs[0], size=(streams, length))
    return xs, ys, rng.random((streams, length)) < 0.15


def flat(params):
    """In the reference's form."""
    own = {
        ("layers", name, key): value
        for name, tree in params.layers.items()
        for key, value in tree.items()
    }
    weights = {("weights", pair): value for pair, value in params.weights.items()}
    biases = {("biases", name): value for name, value in params.biases.items()}
    return {key: np.asarray(value) for key, value in (weights | biases | own).items()}


def assert_close(got, expected, tolerance=1e-9):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b), path
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=str(path))


def assert_same_bits(got, expected):
    assert_close(got, expected, tolerance=0)


def assert_matches(params, expected):
    got = flat(params)
    assert got.keys() == expected.keys()
    for key in got:
        assert np.isfinite(got[key]).all()
        np.testing.assert_allclose(got[key], expected[key], rtol=1e-9, atol=1e-9, err_msg=str(key))


@st.composite
def graphs(draw):
    """Any graph of Dense layers, named so that sorting the names would get the order wrong."""
    names = draw(st.permutations("abcde"))[: draw(st.sampled_from([4, 3, 5, 2]))]
    layers = {names[0]: {"size": draw(st.integers(1, 3))}}
    for name in names[1:]:
        layers[name] = {
            "size": draw(st.integers(2 if name == names[-1] else 1, 3)),
            "activation": draw(st.sampled_from(sorted(set(reference.ACTIVATIONS) - {"softmax"}))),
            "leak": draw(st.sampled_from([1.0, 1.0, 0.4])),
        }
    connections = {}
    for j, target in enumerate(names[1:], 1):
        feeder = draw(st.sampled_from(range(j)[::-1]))
        for i, source in enumerate(names):
            if i == feeder or draw(st.booleans()):
                delays = st.lists(st.integers(int(i >= j), 3), min_size=1, max_size=2, unique=True)
                connections[source, target] = (
                    {"delays": tuple(draw(delays))} if draw(st.booleans()) else {}
                )
    return layers, connections
