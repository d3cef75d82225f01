"""Each rule agrees with XLA, on random shapes and layouts, under the sanitizers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from rtlr._util.control_flow import largest
from rtlr.native.reading import elementwise, expansions, reader
from tests.native import in_c

UNARY = """log log1p expm1 exp2 sqrt cbrt sin cos tan asin acos atan sinh cosh asinh acosh atanh
erf erfc floor ceil neg abs sign exp tanh logistic rsqrt erf_inv is_finite square round
stop_gradient"""
BINARY = "add sub mul div rem max min eq ne lt le gt ge"
BITWISE = "bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic"


class Draws:
    """Each case is a function and its arguments."""

    def __init__(self, seed):
        self.rng, self.float = np.random.default_rng(seed), ("float32", "float64")[seed % 2]
        self.int = ("int32", "uint32", "int64", "uint8", "int16")[seed % 5]

    def shape(self, axes=None, most=7):
        return tuple(
            self.rng.integers(1, most, self.rng.integers(4) if axes is None else axes).tolist()
        )

    def floats(self, shape, wild=0.2):
        edges = self.rng.choice(
            [np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, -2.5, 60, -80, 1e-5], shape
        )
        return np.where(self.rng.random(shape) < wild, edges, self.rng.normal(size=shape)).astype(
            self.float
        )

    def integers(self, shape):
        limit = np.iinfo(self.int)
        edges = self.rng.choice(np.array([limit.min, limit.max, 0], self.int), shape)
        return np.where(
            self.rng.random(shape) < 0.3, edges, self.rng.integers(-9, 40, shape).astype(self.int)
        )

    def laid_out(self, function, make, *shapes):
        """The function reads each argument through a transpose, a reversal and a stride."""
        orders = [self.rng.permutation(len(shape)) for shape in shapes]
        steps = [self.rng.choice([1, 1, -1, 2], len(shape)) for shape in shapes]

        def viewed(*arrays):
            each = zip(arrays, orders, steps, strict=True)
            return function(
                *(x.transpose(o)[tuple(slice(None, None, int(k)) for k in s)] for x, o, s in each)
            )

        stored = zip(shapes, orders, steps, strict=True)
        return viewed, [
            make(tuple(np.multiply(n, abs(s)).astype(int)[np.argsort(o)])) for n, o, s in stored
        ]

    def elementwise(self):
        for name in UNARY.split():
            yield self.laid_out(getattr(lax, name), self.floats, self.shape(2))
        for name in [*BINARY.split(), "pow", "atan2"]:
            yield self.laid_out(getattr(lax, name), self.floats, *[self.shape(2)] * 2)
        for name in f"{BINARY} {BITWISE}".split():
            yield self.laid_out(getattr(lax, name), self.integers, *[self.shape(2)] * 2)
        x, n = self.floats((9,)), self.integers((9,))
        yield lambda n: [-n, ~n, lax.sign(n), abs(n), n**3, n == n, ~(n > 2) & (n < 9)], [n]
        yield (
            lambda x: [
                jnp.round(x),
                x**-3,
                x**0,
                lax.clamp(x[0], x, x[1]),
                lax.nextafter(x[:4] + 3, x[4:8]),
            ],
            [x],
        )
        for dtype in (bool, self.int, "float32"):
            yield lambda x, n, dtype=dtype: [(x * 1e3).astype(dtype), n.astype(dtype)], [x, n]
        yield lambda n, *xs: lax.select_n(n, *xs), [np.int32([2, 0, 1]), x[:3], x[3:6], x[6:]]
        yield (
            lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, "uint8")[::-1], x.dtype),
            [x],
        )

    def moves(self):
        a, b, c = shape = self.shape(3)
        padding = [
            (*self.rng.integers(-(n > 2), 3, 2).tolist(), int(self.rng.integers(3))) for n in shape
        ]
        for function in (
            lambda x: (x + 1).reshape(c, a * b).T.reshape(b, -1, 1).squeeze(2),
            lambda x: jnp.concatenate([x, 2 * x, x[:, :0]], 1)[:, b - 1 :],
            lambda x: jnp.split(jnp.concatenate([x, -x], 2), [c, c + 1], 2),
            lambda x: jnp.unstack(jnp.stack([x, jnp.tile(x[:1, :, :1], (a, 1, c))], 1)),
            lambda x: lax.pad(x, x[0, 0, 0], padding),
            lambda x: (
                jnp.broadcast_to(jnp.tanh(x)[:, None], (a, 3, b, c))
                * lax.broadcasted_iota(x.dtype, (a, 3, b, c), 1)
            ),
            lambda x: x.at[np.array([0, a + 3, 0])].get(mode="fill", fill_value=7),
            lambda x: lax.optimization_barrier(jax.device_put(jnp.copy(checkpoint_name(x, "x")))),
        ):
            yield self.laid_out(function, self.floats, shape)
        x, at = self.floats(shape), self.rng.integers(-2, 9, (5, 3)).astype("int32")
        sizes = [int(self.rng.integers(1, n + 1)) for n in shape]
        yield (
            lambda x, at: lax.dynamic_update_slice(
                x, 2 * lax.dynamic_slice(x, at[0], sizes), at[1]
            ),
            [x, at],
        )
        yield (
            jax.vmap(lambda x, at: lax.dynamic_update_slice(x, x[:1, :1] + 1, at[:2])),
            [self.floats((5, b, c)), at],
        )
        for mode in ("clip", "fill"):
            yield lambda x, at, mode=mode: x.at[at[:, :2], :, at[:, 1:]].get(mode=mode), [x, at]
            yield partial(jnp.take_along_axis, axis=1, mode=mode), [self.floats((5, 4)), at]
        for how in ("add", "subtract", "multiply", "min", "max"):
            yield (
                lambda x, at, y, how=how: getattr(x.at[:, at[:, 0]], how)(y),
                [x, at, self.floats((a, 5, c))],
            )

    def sums(self):
        for name in ("sum", "prod", "max", "min", "argmax", "argmin", "cumsum", "cumprod"):
            shape = self.shape(3, 12)
            function = partial(getattr(jnp, name), axis=int(self.rng.integers(3)))
            yield self.laid_out(function, partial(self.floats, wild=0.02), shape)
            yield self.laid_out(function, self.integers, shape)
        x = self.floats((4, 9))
        yield (
            lambda x: [
                lax.cummax(x, 1, True),
                lax.cummin(x),
                (x > 0).any((0, 1)),
                (x > -2).all(0),
                x[:0].sum(0),
            ],
            [x],
        )
        for over in (lax.psum, lax.pmax, lax.pmin):
            yield jax.vmap(partial(over, axis_name="i"), axis_name="i"), [self.floats((3, 4), 0)]
        yield lambda n: jnp.bitwise_xor.reduce(n), [self.integers((9,))]
        for spec in (
            "ik,kj->ij",
            "ik,jk->ij",
            "bki,bkj->bij",
            "k,kj->j",
            "ik,k->i",
            "i,j->ij",
            "iklb,jlkb->bji",
            "k,k->",
        ):
            sizes = dict(zip("bijkl", (2, *self.shape(2, 45), *self.shape(2, 9)), strict=True))
            shapes = [tuple(sizes[i] for i in side) for side in spec.split("->")[0].split(",")]
            yield self.laid_out(
                partial(jnp.einsum, spec), partial(self.floats, wild=0.005), *shapes
            )
            yield partial(jnp.einsum, spec), [self.floats(shape, 0) for shape in shapes]
        a = self.floats((2, 3, 3), 0)
        yield (
            lambda a: jnp.linalg.cholesky(
                a @ a.mT
                + jnp.eye(3, dtype=a.dtype)[None] * jnp.array([1, -9], a.dtype)[:, None, None]
            ),
            [a],
        )
        flags = dict(
            zip(
                ("left_side", "lower", "transpose_a", "unit_diagonal"),
                (self.rng.random(4) < 0.5).tolist(),
                strict=True,
            )
        )
        yield partial(lax.linalg.triangular_solve, **flags), [a + 4, self.floats((2, 3, 3), 0)]

    def control(self):
        x, n = self.floats((5, 4), 0), np.int32(self.rng.integers(-1, 4))

        def swapping(carry, row):
            return (carry[1], carry[0] * row, carry[2][::-1] + carry[0]), (carry[2].sum(), row)

        def doubling(x):
            return lax.while_loop(lambda x: abs(x).max() < 20, lambda x: 2 * x.T.at[0].add(x[1]), x)

        for reverse in (False, True):
            yield lambda x, r=reverse: lax.scan(swapping, (x[0], x[1], x[0]), x, reverse=r), [x]
        yield lambda x: [doubling(x[:4]), x], [x]
        yield jax.vmap(doubling), [self.floats((3, 2, 2), 0)]
        yield (
            lambda x, n: [
                lax.switch(n, [jnp.sin, lambda x: x, lambda x: x.at[n].set(x[0])], x),
                x[n],
            ],
            [x, n],
        )
        yield (
            lambda x, n: lax.fori_loop(
                0,
                largest(n),
                lambda i, y: lax.cond(i > 0, lambda: y.at[i].add(y[i - 1] + x[i]), lambda: y),
                x,
            ),
            [x, n],
        )
        yield lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), [x]
        yield (
            jax.grad(
                lambda x: jax.checkpoint(lambda x: jax.nn.softplus(x) * jax.nn.relu(x))(x).sum()
            ),
            [x],
        )
        yield (
            lambda x: [
                jnp.searchsorted(jnp.cumsum(abs(x[0])), x[1], side) for side in ("left", "right")
            ],
            [x],
        )

        def random(seed):
            keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), 3), 3)
            normal = jax.vmap(lambda key: jax.random.normal(key, (5,), self.float))(keys)
            bits = jax.random.bits(jax.random.clone(keys[0]), (2, 3), "uint32")
            return normal, bits, jax.random.categorical(keys[1], normal), jax.random.key_data(keys)

        yield random, [n]


KINDS = "elementwise", "moves", "sums", "control"
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.one_in(2)
def test_each_rule_agrees_with_xla(kind, seed, tmp_path):
    draws = Draws(seed)
    functions, arguments = zip(*getattr(draws, kind)(), strict=True)

    def all_of(*arguments):
        return [function(*given) for function, given in zip(functions, arguments, strict=True)]

    expected, tolerance = jax.jit(all_of)(*arguments), 2e-5 if draws.float == "float32" else 1e-12
    for for_speed in (True, False):
        got = in_c(all_of, arguments, tmp_path, for_speed)
        for ours, (path, theirs) in zip(got, jax.tree.leaves_with_path(expected), strict=True):
            assert ours.dtype == theirs.dtype
            compare = np.testing.assert_array_equal
            if ours.dtype.kind == "f":
                compare = partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
            compare(ours, theirs, err_msg=f"case {jax.tree_util.keystr(path)}, {for_speed=}")


def test_those_cases_meet_every_rule(monkeypatch):
    met, read_one = set(), reader._read_one
    monkeypatch.setattr(
        reader, "_read_one", lambda *given: met.add(given[1].primitive.name) or read_one(*given)
    )
    for kind in KINDS:
        for function, arguments in getattr(Draws(0), kind)():
            reader.read(jax.make_jaxpr(function)(*arguments))
    rules = {*elementwise.RULES, *reader.READERS, *expansions.EXPANSIONS}
    in_some_releases = {"stack", "unstack", "one_minus_square", "le_to", "lt_to"}
    assert rules - met <= {"where", "round_away", "round_to_even", *in_some_releases}


def test_our_exp_and_tanh_are_right_over_the_whole_range(tmp_path):
    x = np.concatenate(
        [np.linspace(-87, 88.7, 5001), np.geomspace(1e-30, 9, 5000)], dtype="float32"
    )
    for got, exact in zip(
        in_c(lambda x: (jnp.exp(x), jnp.tanh(x)), [x], tmp_path, True),
        (np.exp, np.tanh),
        strict=True,
    ):
        np.testing.assert_allclose(got, exact(x.astype(float)), rtol=4e-7)


def test_products_by_blocks_can_read_and_write_the_functions_own_small_arrays(tmp_path):
    def products(x, w):
        first, second, third = (w @ (x + i) for i in range(3))
        return (first * second + third) * first.sum()

    random = np.random.default_rng(0)
    given = [random.normal(size=shape).astype("float32") for shape in (16, (5, 16))]
    np.testing.assert_allclose(in_c(products, given, tmp_path, True)[0], products(*given), 1e-4)


def test_a_result_that_is_never_used_needs_no_rule(tmp_path):
    (got,) = in_c(lambda x: [jnp.fft.fft(x), x + 1][1], [np.ones(3)], tmp_path, False)
    assert got.tolist() == [2, 2, 2]
