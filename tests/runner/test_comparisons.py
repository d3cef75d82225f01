"""What a comparison reports: intervals, differing settings, costs, budgets, curves and files."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats

import rtlr
from rtlr._util.intervals import interval_of
from rtlr.cli import main
from rtlr.runner.config.settings import load, variants_of
from rtlr.runner.jobs.budget import within_budgets
from rtlr.runner.results.differences import differing_settings, paired_differences, verdict
from rtlr.tables.markup import as_latex, as_markdown
from tests.cases import assert_close

CONFIG = {
    "seeds": 3,
    "data": {"task": "add", "steps": 3000, "lags": [1, 2], "validation": 0.1},
    "network": {
        "layers": {
            "x": "Input",
            "h": {"kind": "Dense", "size": 4, "activation": "tanh"},
            "y": "Dense",
        },
        "connections": [["x", "h"], ["h", "h"], ["h", "y"]],
    },
    "optimizer": {"kind": "adam", "learning_rate": 0.01},
    "method": "RTRL",
}
NAME = r"50% $x_1$ & <b>|\y"


def net_of(size):
    layers = {"x": rtlr.Input(2), "h": rtlr.Dense(size, "tanh"), "y": rtlr.Dense(2)}
    return rtlr.Network(layers, CONFIG["network"]["connections"])


def summary_of(column="test_loss", **scores):
    rows = [(run, seed, x) for run, each in scores.items() for seed, x in enumerate(each)]
    return pd.DataFrame(rows, columns=["run", "seed", column]).assign(chosen=True)


@pytest.mark.parametrize("seeds", [3, 9])
def test_the_intervals_cover_a_known_difference_95_times_in_100(seeds):
    random = np.random.default_rng(seeds)
    luck = 5 * random.normal(size=(20_000, seeds))
    first, second = (luck + mean + random.normal(size=luck.shape) for mean in (0.3, 0))
    _, low, high = interval_of(first - second)
    assert np.mean((low < 0.3) & (high > 0.3)) == pytest.approx(0.95, abs=0.005)
    row = paired_differences(summary_of(a=first[0], b=second[0])).iloc[0]
    assert_close(np.array([row.low, row.high]), np.array([low[0], high[0]]))
    assert_close(
        np.array([low[0], high[0]]),
        np.array(stats.ttest_rel(first[0], second[0]).confidence_interval()),
    )


@pytest.mark.parametrize(
    ("summary", "differing", "words"),
    [
        (summary_of(a=[1, 5, 9], b=[1.5, 5.4, 9.6]), [], "The winner is a:"),
        (summary_of("return", a=[1, 5, 9], b=[1.5, 5.4, 9.6]), [], "The winner is b:"),
        (summary_of(a=[1, 5, 9], b=[1.5, 4.9, 9.6], c=[2, 6, 10]), [], "cannot tell a from b."),
        (summary_of(a=[1, 5, 9], b=[1, 5, 9]), [], "cannot tell a from b."),
        (summary_of(a=[1, 5, 9], b=[2, 6, np.inf]), [], "diverged"),
        (summary_of(a=[2, 6, np.inf], b=[1, 5, np.inf]), [], "diverged"),
        (summary_of(a=[2, 3.01, 4], b=[1, 2, 3.02, 30]), [], "some seeds have no score"),
        (summary_of(a=[1], b=[2]), [], "two or more seeds"),
        (summary_of(a=[1, 5], b=[2, 6]), ["data.horizon"], "not scored on the same thing"),
    ],
)
def test_a_winner_is_named_only_if_its_intervals_leave_out_zero(summary, differing, words):
    assert words in verdict(summary, differing)


def test_names_stay_text_in_markup():
    table = pd.DataFrame({"run": [NAME, "[a](b)\n--"]})
    assert as_markdown(table).splitlines()[2:] == [
        r"| 50% \$x\_1\$ \& \<b\>\|\\y |",
        r"| \[a\](b) -- |",
    ]
    assert as_latex(table).splitlines()[4:6] == [
        r"50\% \$x\_1\$ \& \textless{}b\textgreater{}\textbar{}\textbackslash{}y \\",
        r"{[}a{]}(b) -{}- \\",
    ]


@pytest.mark.slow
def test_a_folder_says_how_its_runs_differ_and_what_they_cost(tmp_path):
    runs = {NAME: {}, "window": {"method": {"kind": "BPTT", "window": 5}}}
    results = rtlr.run_experiment(CONFIG | {"runs": runs}, tmp_path, progress=False)
    table, summary = results.table(), results.summary
    assert list(table.columns[-2:]) == ["method", "update_every"]
    assert list(table["update_every"]) == [1, 5] and "update_every" in repr(results)
    costs = rtlr.costs(net_of(4), [rtlr.RTRL(), rtlr.BPTT(5)], optimizer=optax.adam(0.01))
    assert table[["state_bytes", "operations"]].to_numpy().tolist() == [[*c[1:]] for c in costs]
    bits = summary.groupby("run", sort=False)["test_loss"].mean() / np.log(2)
    assert_close(table["mean"].to_numpy(), bits.to_numpy())
    (row,) = pd.read_csv(tmp_path / "differences.csv").itertuples()
    assert (row.run, row.against) == (NAME, "window")
    assert row.difference == pytest.approx(-bits.diff().iloc[1] * np.log(2))
    last = results.curves.dropna(subset="validation_loss").groupby(["run", "seed"], sort=False)
    assert set(last.size()) == {3}
    assert_close(last["validation_loss"].last().to_numpy(), summary["validation_loss"], 5e-3)
    (tmp_path / "records/window-seed0.json").unlink()
    assert rtlr.Results.load(tmp_path).table()["seeds ok"]["window"] == "2/3"
    assert main(["plot", str(tmp_path), "--format", "svg"]) == 0
    assert 'width="237.6pt"' in (tmp_path / "curves-of-validation.svg").read_text()
    assert main(["plot", str(tmp_path), "--format", "pdf"]) == 0
    assert b"Type3" not in (tmp_path / "scores.pdf").read_bytes()
    assert r"50\% \$x" in (tmp_path / "summary.tex").read_text()


def sized(budget, **more):
    return within_budgets(variants_of(load(CONFIG | more, {"budget": budget}).settings))[0].settings


@pytest.mark.parametrize("kind", ["memory", pytest.param("operations", marks=pytest.mark.slow)])
def test_a_budget_gives_the_largest_size_that_fits(kind):
    size = sized({kind: 6000, "adjust": "network.layers.h.size"})["network"]["layers"]["h"]["size"]
    fits, too_large = (
        rtlr.costs(net_of(n), [rtlr.RTRL()], optimizer=optax.adam(0.01))[0][1 + (kind != "memory")]
        for n in (size, size + 1)
    )
    assert fits <= 6000 < too_large


@pytest.mark.slow
def test_a_budget_heeds_strides_stages_and_runs_that_have_none():
    budget = {"memory": 4000, "adjust": "method.window"}
    method = {"kind": "BPTT", "stride": 4}
    assert sized(budget, method=method)["method"]["window"] > 4
    assert sized(budget, method="BPTT", training={"update_every": 4})["method"]["window"] == 4
    with pytest.raises(ValueError, match=r"even at method\.window = 4"):
        sized(budget, method=method, training={"stages": [{"batch_size": 64}, {}]})
    grid = {"grid": {"budget.memory": [1, 2]}, "runs": {"a": {"budget": False}}}
    assert len(variants_of(load(CONFIG | grid, None).settings)) == 1


def test_settings_that_differ_never_look_alike():
    usual = {"network": {"layers": [], "connections": []}}
    optimizers = "rmsprop", {"kind": "rmsprop", "eps_in_sqrt": False}, "adam"
    assert differing_settings([usual | {"optimizer": each} for each in optimizers]) == {
        "optimizer": ["rmsprop", "rmsprop(eps_in_sqrt=False)", "adam"]
    }


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"memory": 10, "adjust": "network.layers.h.size"}, "even at network.layers.h.size = 1"),
        ({"memory": 1e5, "adjust": "training.epochs"}, "hardly grow"),
        ({"adjust": "method.window"}, "expected memory, operations or both"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(budget, message):
    with pytest.raises(ValueError, match=message):
        sized(budget)


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_streams_from_a_config_learn_as_a_learner_does_on_stretches(tmp_path, monkeypatch):
    more = {"seeds": 1, "training": {"batch_size": 7, "epochs": 2, "dtype": "float64"}}
    more |= {"execution.checkpoint_seconds": 0, "optimizer.learning_rate": 1e-3}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rtlr.runner.jobs.job.Job._is_forgotten", lambda _, c: c.epoch == 1)
        patch.setattr("rtlr.runner.jobs.job.Job._results", lambda *_: 1 / 0)
        rtlr.run_experiment(CONFIG, tmp_path, more, progress=False)
    results = rtlr.run_experiment(CONFIG, tmp_path, more, progress=False)
    xs, ys, _ = (a[:2100].reshape(7, 300, -1) for a in rtlr.AddTask(3000, (1, 2)).sample(0))
    learner = rtlr.Learner(net := net_of(4), rtlr.RTRL(), optax.adam(1e-3), "cross_entropy")
    state = learner.init(net.init(jax.random.key(0), float), 7)
    resets = np.broadcast_to(np.arange(300) == 0, (7, 300))
    for _ in range(2):
        state, out = learner.run(state, xs, ys, resets)
    assert_close(results.model("rtrl").params, state.params, 1e-8)
    met = results.curves.query("step > 2100")
    assert np.average(met["loss"], weights=met["count"]) == pytest.approx(
        np.nanmean(out.loss), 1e-3
    )
    assert results.summary["update_every"][0] == 7


def test_a_density_is_a_mask_that_keeps_that_share():
    def weight(seed):
        loop = rtlr.Connection("h", "h", density=0.25)
        net = rtlr.Network(net_of(8).layers, [("x", "h"), loop, ("h", "y")])
        return net.init(jax.random.key(seed)).weights["h", "h"] != 0

    assert weight(0).sum() == 16 and (weight(0) == weight(1)).all()
    with pytest.raises(ValueError, match="density"):
        rtlr.Connection("h", "h", density=0)
