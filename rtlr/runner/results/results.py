"""The results of an experiment, as tidy tables."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rtlr._util import files
from rtlr._util.checks import check_between, check_choice, check_count
from rtlr._util.settings import Json
from rtlr.agents.agent import Agent
from rtlr.agents.state import AgentState
from rtlr.forecast.model import Model
from rtlr.plots import breakdown, comparison, predictions, residuals, style
from rtlr.runner.config.settings import variants_of
from rtlr.runner.plan.agent_plan import AgentPlan
from rtlr.runner.results.choice import best_in, chosen_in, goal_of, swept_keys
from rtlr.runner.results.differences import paired_differences
from rtlr.runner.results.folder import ENSEMBLE, Folder
from rtlr.runner.results.printed import comparison_of, notes_on
from rtlr.runner.results.table import costs_of, for_a_paper, scores_of, settings_of
from rtlr.storage.archive import Damaged
from rtlr.storage.checkpoints import load_state
from rtlr.tables.markup import as_latex, as_markdown
from rtlr.tables.spreadsheet import write_csv

_TABLES = ("curve", "predictions", "horizons", "confusion", "overview", "test_files", "inputs")
_MEAN = " ensemble"
FORMATS = ("png", "pdf", "svg")


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """What `run_experiment` found. A seed that diverged has infinite errors, never NaN.

    Attributes:
        summary: a row for each run and seed. Each point of a grid is a run.
        curves: the loss or the return met while learning, and any validation loss, by step.
        predictions: the start of the test part, in the data's own units.
        settings: each run's resolved config.
        horizons: with several, the test loss at each, beside the baselines'.
        confusion: for classes, how often each was taken for each in the test part.
        test_files: with several, the scores on each.
    """

    folder: Path
    summary: pd.DataFrame
    curves: pd.DataFrame
    predictions: pd.DataFrame
    settings: dict[str, dict[str, Json]]
    horizons: pd.DataFrame = field(default_factory=pd.DataFrame)
    confusion: pd.DataFrame = field(default_factory=pd.DataFrame)
    _overview: pd.DataFrame = field(default_factory=pd.DataFrame)
    test_files: pd.DataFrame = field(default_factory=pd.DataFrame)
    _inputs: pd.DataFrame = field(default_factory=pd.DataFrame)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Results":
        """Reads a folder, with no training. Unfinished seeds have the status "not finished"."""
        place = Folder(Path(folder))
        manifest = place.manifest()
        rows = []
        tables: dict[str, list[pd.DataFrame]] = {name: [] for name in _TABLES}
        for run in manifest["runs"]:
            for seed in manifest["seeds"] + [ENSEMBLE] * bool(run["settings"].get("ensemble")):
                suffix = _MEAN * (seed == ENSEMBLE)
                key = {"run": run["run"] + suffix, "method": run["method"], "seed": seed}
                record = place.read_record(run["run"], seed) or {}
                summary = record.get("summary", {"status": "not finished"})
                rows.append(key | summary | {"name": run["name"] + suffix} | run["swept"])
                for name in filter(record.get, tables):
                    tables[name].append(pd.DataFrame(key | record[name]))
        if not tables["curve"]:
            raise ValueError(f"{folder} has no finished run yet")
        summary = pd.DataFrame(rows)
        summary["chosen"] = is_chosen = chosen_in(summary, manifest["runs"])
        summary["chosen"] |= summary["run"].isin(summary["run"][is_chosen] + _MEAN)
        curves, predicted, *others = (
            pd.concat(parts or [pd.DataFrame()], ignore_index=True) for parts in tables.values()
        )
        if "row" in predicted:
            predicted["row"] = predicted["row"].astype("Int64").where(predicted["row"] >= 0)
        settings = {run["run"]: run["settings"] for run in manifest["runs"]}
        return cls(place.path, summary, curves, predicted, settings, *others)

    @property
    def score(self) -> str:
        """The column that tables and pictures show by default."""
        finished = self.summary[self.summary["status"] != "not finished"]
        usual = finished.filter(["test_nmse", "test_bits_per_character", "test_bits"])
        return next(iter(usual.dropna(axis="columns")), goal_of(self.summary).score)

    @property
    def differences(self) -> pd.DataFrame:
        """For each pair of chosen runs, the mean of `run` less `against` and its 95% interval.

        It is of the test loss, or of an agent's return, paired by seed.
        """
        return paired_differences(self._chosen)

    def agent(self, run: str, seed: int = 0) -> tuple[Agent, AgentState]:
        """A run's agent and its last state. Modules that the config names must be importable."""
        place = Folder(self.folder)
        variants = {each.label: each for each in variants_of(place.manifest()["config"])}
        check_choice("run", run, variants)
        agent = AgentPlan(variants[run]).agent
        return agent, load_state(model_path(self, run, seed), agent)

    def model(self, run: str, seed: int = 0) -> Model:
        """The network as it was at the end of that run. "RUN ensemble" is the mean of its seeds."""
        check_choice("run", run, self.summary["run"].unique())
        path = model_path(self, run, seed)
        try:
            return Model.load(path)
        except FileNotFoundError as error:
            remedy = f"{error.strerror} (the same run makes it again)"
            raise FileNotFoundError(error.errno, remedy, str(path)) from None
        except Damaged as error:
            raise Damaged(path, "Delete it, and the same run makes it again") from error

    def best(self) -> Model:
        """The model of the run and seed with the lowest validation loss: `models/best.npz`."""
        if (best := best_in(self.summary)) is None:
            raise ValueError(
                "best: expected a run with a finite validation loss. Set data.validation"
            )
        return self.model(*best)

    def table(self) -> pd.DataFrame:
        """A row for each chosen run, with its scores, its costs and the settings that differ.

        `mean`, `low` and `high` are the main score's mean over the seeds and its 95% interval.
        `lowest` and `highest` are its range, and the columns that name a score are medians.
        """
        return self._scores.join(costs_of(self._chosen)).join(self._differing)

    def plot_curves(
        self,
        x: Literal["step", "seconds"] = "step",
        points: int = 25,
        ax: Axes | None = None,
        *,
        validation: bool = False,
    ) -> Figure:
        """The chosen runs' learning curves: the mean over the seeds, and its 95% interval.

        Fewer `points`, of the 100 that are recorded, make a smoother curve. With `validation`, it
        is the loss on that part.
        """
        check_count("points", points)
        check_choice("x", x, ("step", "seconds"))
        curves, y = self.curves, "return" if "return" in self.curves else "loss"
        label = f"{y} while learning"
        if validation:
            if "validation_loss" not in curves:
                raise ValueError("validation: expected runs with training.validation_points")
            curves = curves.assign(loss=curves["validation_loss"], count=1).dropna(subset="loss")
            label, points = "validation loss", len(curves)
        curves, score = curves.rename(columns={y: "loss"}), "test_loss"
        if self.score.startswith("test_bits"):
            curves["loss"], label, score = (
                curves["loss"] / np.log(2),
                f"{label}, in bits",
                self.score,
            )
        runs = self._chosen[self._chosen["run"].isin(curves["run"])].query("seed >= 0")
        return comparison.plot_curves(curves, runs, x, points, ax, label, score)

    def plot_scores(
        self, by: str | None = None, score: str | None = None, ax: Axes | None = None
    ) -> Figure:
        """Each seed's final score: by chosen run, or against a swept setting or a cost.

        Against a setting, the score is by default the validation loss, which made the choice.
        """
        validation = goal_of(self.summary).validation
        is_chosen = by in self._swept and not str(by).startswith("budget")
        is_validated = is_chosen and self.summary[validation].notna().any()
        score = score or (validation if is_validated else self.score)
        numeric = self.summary.select_dtypes("number").columns
        check_choice("score", score, numeric)
        if by is None:
            return comparison.plot_scores(self._chosen, score, ax)
        costs = list(self.summary.filter(list(comparison.COSTS)))
        check_choice("by", by, [*self._swept, *costs])
        if by in costs:
            return comparison.plot_costs(self._chosen, by, score, ax)
        return comparison.plot_sweep(self.summary, by, self._swept, score, ax)

    def plot_predictions(
        self,
        run: str | None = None,
        seed: int | None = None,
        steps: int = 200,
        ax: Axes | None = None,
    ) -> Figure:
        """The first target column over the first test steps, for one run or all chosen ones."""
        if self.predictions.empty:
            raise ValueError("plot_predictions: expected runs on data, got those of agents")
        seed = int(self.predictions["seed"].iloc[0]) if seed is None else seed
        check_choice("seed", seed, self.predictions["seed"].unique())
        check_choice("run", run, [None, *self.summary["run"].unique()])
        shown = self._chosen if run is None else self.summary[self.summary["run"] == run]
        rows = self.predictions[
            self.predictions["run"].isin(shown["run"])
            & self.predictions["seed"].isin([seed, ENSEMBLE])
        ]
        return predictions.plot_runs(rows, self.summary if run else self._chosen, steps, ax)

    def plot_parts(self, ax: Axes | None = None) -> Figure:
        """A file's first target from start to end, with the cuts and the best run's forecasts."""
        overview = self._of_best(self._overview, "plot_parts", "a file's numbers, cut in time")
        first = overview.iloc[0]
        own = self.predictions[self.predictions["run"] == first["run"]]
        overview, own = (each[each["seed"] == first["seed"]] for each in (overview, own))
        return predictions.plot_parts(overview, own, self.summary, ax)

    def plot_residuals(self, run: str | None = None, seed: int | None = None) -> Figure:
        """A simulation of the test part's start, and its residual. By default, the best one's."""
        first = self._of_best(self._inputs, "plot_residuals", "a file, and a horizon of 0").iloc[0]
        usual = best_in(self.summary[self.summary["run"].isin(self._inputs["run"])])
        usual = usual or (first["run"], first["seed"])
        run, seed = run or usual[0], usual[1] if seed is None else seed
        check_choice("run", run, self._inputs["run"].unique())
        check_choice("seed", seed, self._inputs["seed"][self._inputs["run"] == run].unique())
        rows, inputs = (
            t[(t["run"] == run) & (t["seed"] == seed)] for t in (self.predictions, self._inputs)
        )
        rows, inputs = (
            rows[rows["column"] == rows["column"].iloc[0]],
            inputs.filter(regex="^input "),
        )
        inputs = inputs.dropna(axis="columns", how="all").rename(columns=lambda name: name[6:])
        figure = residuals.plot_residuals(rows["prediction"], rows["target"], inputs)
        figure.suptitle(
            style.literal(f"{rows['column'].iloc[0]} in the test part: {run}, seed {seed}")
        )
        return figure

    def plot_horizons(self, ax: Axes | None = None) -> Figure:
        """The chosen runs' test loss at each horizon, beside the baselines'."""
        self._of_best(self.horizons, "plot_horizons", "a list of horizons")
        return breakdown.plot_horizons(self.horizons, self._chosen, ax)

    def plot_confusion(self, run: str | None = None, ax: Axes | None = None) -> Figure:
        """The test part's confusion matrix, over all seeds of one run: by default the best."""
        rows = self._of_best(self.confusion, "plot_confusion", "up to 50 classes")
        if run is not None:
            check_choice("run", run, self.confusion["run"].unique())
            rows = self.confusion[self.confusion["run"] == run]
        return breakdown.plot_confusion(rows, ax)

    def _of_best(self, table: pd.DataFrame, caller: str, needs: str) -> pd.DataFrame:
        """The rows of the run with the lowest test loss."""
        if not len(table):
            raise ValueError(f"{caller}: expected the results of a run with {needs}")
        own = self.summary[self.summary["run"].isin(table["run"])]
        runs = own.groupby("run").agg({"chosen": "first", "test_loss": "median"})
        best = runs.sort_values(["chosen", "test_loss"], ascending=[False, True]).index[0]
        return table[table["run"] == best]

    def write(self, format: str = "png", width: float | None = None) -> None:
        """Writes the tables as CSV, Markdown and LaTeX, and the pictures. This is `rtlr plot`.

        Args:
            format: "png", "pdf" or "svg".
            width: of a picture, in inches. By default a PDF or SVG fits a paper's column.
        """
        check_choice("format", format, FORMATS)
        if width is not None:
            check_between("width", width, 2, 50)
        for name in ("summary", "curves", "differences"):
            write_csv(self.folder / f"{name}.csv", getattr(self, name))
        for name in ("predictions", "horizons", "confusion", "test_files"):
            if len(getattr(self, name)):
                write_csv(self.folder / f"{name}.csv", getattr(self, name))
        text = for_a_paper(self.table(), self._differing, self.score)
        files.write_text(self.folder / "summary.md", as_markdown(text))
        files.write_text(self.folder / "summary.tex", as_latex(text))
        with style.for_print(width or (None if format == "png" else style.COLUMN)):
            for name, figure in self._pictures().items():
                files.write_figure(self.folder / f"{name}.{format}", figure)

    def _pictures(self) -> dict[str, Figure]:
        pictures = {
            "curves": self.plot_curves(),
            "curves-by-seconds": self.plot_curves("seconds"),
            "scores": self.plot_scores(),
            "scores-by-seconds": self.plot_scores("run_seconds"),
            "scores-by-memory": self.plot_scores("state_bytes"),
        }
        if "operations" in self.summary:
            pictures["scores-by-operations"] = self.plot_scores("operations")
        if "validation_loss" in self.curves:
            pictures["curves-of-validation"] = self.plot_curves(validation=True)
        if len(self.predictions):
            pictures["predictions"] = self.plot_predictions()
        if len(self._overview):
            pictures["parts"] = self.plot_parts()
        if len(self._inputs):
            with suppress(ValueError):  # The test part may have too few targets.
                pictures["residuals"] = self.plot_residuals()
        if len(self.horizons):
            pictures["scores-by-horizon"] = self.plot_horizons()
        if len(self.confusion):
            pictures["confusion"] = self.plot_confusion()
        if "gradient_error" in self.curves:
            pictures["curves-of-gradient-error"] = comparison.plot_gradient_errors(
                self.curves, self.summary
            )
        for key in (key for key in self._swept if not key.startswith("budget")):
            pictures[f"scores-by-{re.sub(r'[^A-Za-z0-9_]+', '-', key)}"] = self.plot_scores(key)
        return pictures

    @property
    def _chosen(self) -> pd.DataFrame:
        return self.summary[self.summary["chosen"] & (self.summary["status"] != "not finished")]

    @property
    def _swept(self) -> list[str]:
        return swept_keys(self.summary)

    @property
    def _scores(self) -> pd.DataFrame:
        return scores_of(self._chosen, self.score, self.summary["run"].value_counts())

    @property
    def _differing(self) -> pd.DataFrame:
        ensembles = {run + _MEAN: each for run, each in self.settings.items()}
        return settings_of(self._chosen, ensembles | self.settings)

    def __repr__(self) -> str:
        lines = comparison_of(self._chosen, self._scores, self._differing, self.score)
        return "\n".join([*lines, *notes_on(self.summary, self.test_files)])


def model_path(results: Results, run: str, seed: int) -> Path:
    """An ensemble is filed under its run's own label."""
    if run not in results.settings:
        run, seed = run.removesuffix(_MEAN), ENSEMBLE
    check_choice("seed", seed, results.summary["seed"].unique())
    return Folder(results.folder).model(run, seed)
