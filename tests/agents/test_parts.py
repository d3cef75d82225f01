"""Q(lambda), preprocessing and the bundled tasks, each against a reference."""

import gymnasium
import jax
import numpy as np
import optax
import pytest

import rtlr
from tests import reference
from tests.agents.test_agent import Walk
from tests.cases import assert_close, assert_matches, assert_same_bits, flat, random_params

SPEC = (
    {
        "x": {"size": 2},
        "a": {"size": 2},
        "r": {"size": 1},
        "h": {"kind": "RTU", "size": 2},
        "q": {"size": 2},
    },
    {(source, "h"): {} for source in "xar"} | {("h", "q"): {}},
)
NET = rtlr.Network(
    {n: rtlr.Input(SPEC[0][n]["size"]) for n in "xar"} | {"h": rtlr.RTU(2), "q": rtlr.Dense(2)},
    list(SPEC[1]),
)
OPTIONS = {
    "normalise_observations": True,
    "normalise_rewards": True,
    "discount": 0.9,
    "trace_decay": 0.7,
}
OPTIONS |= {"previous_action": "a", "previous_reward": "r", "epsilon": 0.5}
AGENT = rtlr.QLambda(NET, rtlr.RTRL(), optax.sgd(0.05), **OPTIONS)


def by_the_equations(params, actions):
    def step(state, seen, action, reward):
        x = (seen[-1] - np.mean(seen, 0)) / np.sqrt(np.var(seen, 0) + 1e-8)
        inputs = {"x": x[None], "a": action[None], "r": np.array([[reward]])}
        state, now = reference.step(SPEC, reference.nudged(params), state, inputs, [0])
        return state, now["q"][:, 0]

    world, seen, sums, greedy = None, [], [], []
    for action in np.asarray(actions):
        if world is None:
            (world, x), state, last, z, total = Walk().reset(None), {}, (np.zeros(2), 0), {}, 0
        seen.append(np.asarray(x))
        state, q = step(state, seen, *last)
        greedy.append(q[0].real.argmax() == action)
        world, x, reward, terminated, truncated = jax.device_get(Walk().step(world, action, None))
        sums.append(total := 0.9 * total + reward)
        last = np.eye(2)[action], reward / np.sqrt(np.mean(np.square(sums)))
        ahead = step(state, [*seen, x], *last)[1][0].real.max()
        delta = last[1] + 0.9 * (not terminated) * ahead - q[0, action].real
        slopes = reference.slopes(params, q[:, action])
        z = {key: 0.63 * greedy[-1] * z.get(key, 0) + slope for key, slope in slopes.items()}
        params = {key: weight + 0.05 * delta * z[key] for key, weight in params.items()}
        world = None if terminated or truncated else world
    assert 0.55 < np.mean(greedy) < 0.95
    return params


@pytest.fixture(scope="module")
def trained():
    return AGENT.run(AGENT.init(random_params(NET)), Walk(), 40)


def test_q_lambda_with_all_preprocessing_follows_the_equations(trained):
    assert_matches(trained[0].params, by_the_equations(flat(random_params(NET)), trained[1].action))


def test_the_statistics_are_saved_and_watching_leaves_them_alone(trained, tmp_path):
    rtlr.save_state(tmp_path / "agent.npz", AGENT, state := trained[0])
    assert_same_bits(rtlr.load_state(tmp_path / "agent.npz", AGENT).statistics, state.statistics)
    watched = AGENT.act(AGENT.act(state, [9.0, 9.0])[0], [9.0, 9.0])[0]
    assert_same_bits(watched.statistics.observations, state.statistics.observations)
    other = rtlr.QLambda(NET, rtlr.RTRL(), **OPTIONS | {"normalise_rewards": False})
    with pytest.raises(ValueError, match="normalise_rewards is True there"):
        rtlr.load_state(tmp_path / "agent.npz", other)


def test_sparse_weights_leave_each_unit_some_input():
    for fan_in, kept in ((50, 5), (3, 1)):
        weight = rtlr.sparse_init()(jax.random.key(0), (fan_in, 20))
        assert set((weight != 0).sum(axis=0).tolist()) == {kept}
        assert abs(weight).max() <= fan_in**-0.5 and (weight != 0).any(axis=1).sum() > kept


@pytest.mark.parametrize("balances", [False, True])
def test_the_cart_pole_is_gymnasiums(balances):
    ours, theirs = jax.jit(rtlr.CartPole().step), gymnasium.make("CartPole-v1")
    seen, t, ended = theirs.reset(seed=0)[0], 0, [False]
    while not any(ended):
        action, before = int(seen @ [0.1, 0.5, 10, 2] > 0 or not balances), theirs.unwrapped.state
        (_, t), shown, *outcome = ours((np.array(before), t), action, None)
        seen, reward, *ended, _ = theirs.step(action)
        assert_close(np.float32(shown), seen, 1e-6)
        assert outcome == [reward, *ended]
    assert ended == [not balances, balances]


def test_repeat_first_deals_a_whole_deck_and_pays_1_for_a_perfect_episode():
    game, keys = rtlr.RepeatFirst(), jax.random.split(jax.random.key(0), 52)
    world, first = game.reset(keys[0])

    def step(world, key):
        world, *results = game.step(world, first.argmax(), key)
        return world, results

    cards, rewards, ended, _ = jax.lax.scan(step, world, keys[1:])[1]
    assert (first + cards.sum(axis=0)).tolist() == [13] * 4
    assert float(rewards.sum()) == pytest.approx(1) and np.flatnonzero(ended).tolist() == [50]
