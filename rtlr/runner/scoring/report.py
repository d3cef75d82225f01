"""One seed's record, from the metrics of its group."""

import numpy as np

from rtlr._util.settings import Json
from rtlr._util.trees import at_index
from rtlr.forecast.scaling import ByLayer
from rtlr.learning.offline import scores
from rtlr.runner.data.linear import linear_forecasts
from rtlr.runner.scoring import predictions
from rtlr.runner.scoring.metrics import GRADIENT_ERROR, PARTS, Metrics

_SCORES = ("loss", "nmse", "rmse", "accuracy")
Sums = dict[str, ByLayer]
"""By part and head, as `scores.from_sums` takes them."""


class Report:
    def __init__(self, metrics: Metrics, i: int) -> None:
        self.metrics, self.plan, self.feed, self.ports = (
            metrics,
            metrics.plan,
            metrics.feed,
            metrics.ports,
        )
        self.seed, self.scalings = self.feed.seeds[i], self.feed.scalings[i].scores
        self.arrays = {
            name: each if name.endswith("seconds") else at_index(each, i)
            for name, each in metrics.arrays.items()
        }

    def record(self, diverged_at: int, steps_per_position: int) -> dict[str, Json]:
        """One seed's summary, curve and predictions."""
        sums = self._sums()
        summary = self._summary(diverged_at, sums)
        curve = self._curve(diverged_at, steps_per_position)
        if GRADIENT_ERROR in self.arrays:
            counts, errors = self.arrays[GRADIENT_ERROR].T
            curve[GRADIENT_ERROR] = errors / np.where(counts > 0, counts, np.nan)
            summary[GRADIENT_ERROR] = np.fmax.reduce(curve[GRADIENT_ERROR])
        if "validation_curve" in self.arrays:
            curve["validation_loss"] = self.arrays["validation_curve"]
        others = {
            "horizons": self._by_horizon(sums),
            "confusion": self._confusion(),
            "overview": predictions.overview_of(self.plan),
            "test_files": self._by_file(summary["status"]),
            "inputs": predictions.inputs_of(self.plan),
        }
        record = {"summary": summary, "curve": curve, "predictions": self._predictions()}
        return record | {name: table for name, table in others.items() if table}

    def _sums(self) -> Sums:
        heads = self.arrays["heads"]
        sums = {part: {head: heads[head][part] for head in self.ports} for part in PARTS}
        sums["linear"] = {head: np.zeros_like(each) for head, each in sums["test"].items()}
        forecasts, targets = linear_forecasts(self.plan, self.seed)
        for head, ys in forecasts.items():
            sums["linear"][head] = self.metrics.terms(head, ys[None], targets[head][None])[0].sum(
                axis=0
            )
        return sums

    def _by_horizon(self, sums: Sums) -> dict[str, Json]:
        horizons = self.plan.horizons
        if len(horizons) == 1:
            return {}
        table: dict[str, Json] = {"horizon": horizons}
        for part in ("test", "baseline", "linear"):
            each = np.concatenate(list(sums[part].values())).reshape(-1, len(horizons), 4)
            counts, errors = each.sum(axis=0).T[:2]
            table[f"{part}_loss"] = errors / np.where(counts > 0, counts, np.nan)
        return table

    def _by_file(self, status: str) -> dict[str, Json]:
        if "files" not in self.arrays or self.plan.table is None:
            return {}
        names, rows = self.plan.table.test_files, []
        for i in range(len(names)):
            scored = self._scores("test", at_index(self.arrays["files"], i))
            worst = {name: 0.0 if name.startswith("accuracy") else np.inf for name in scored}
            rows.append(worst if status.startswith("diverged") else scored)
        return {"file": names} | {f"test_{name}": [row[name] for row in rows] for name in rows[0]}

    def _confusion(self) -> dict[str, Json]:
        rows = [
            (head, str(names[target]), str(names[predicted]), int(count))
            for head, counts in self.arrays["confusion"].items()
            for names in [self.plan.class_names(head) or range(len(counts))]
            for (target, predicted), count in np.ndenumerate(counts)
            if counts.any()
        ]
        return dict(zip(("head", "target", "predicted", "count"), zip(*rows), strict=False))  # noqa: B905

    def _scores(self, part: str, sums: ByLayer) -> dict[str, float]:
        each = {}
        for head, port in self.ports.items():
            deviation = scaling.deviation if (scaling := self.scalings[head]) else 1.0
            each[head] = scores.from_sums(port.loss, sums[head], deviation)
        scored = dict.fromkeys(_SCORES, np.nan) | scores.of_heads(
            each, self.plan.loss, len(each) > 1
        )
        if part in ("baseline", "linear"):
            # Classes have none, and a sum without them would flatter it.
            scored["loss"] = sum(own.get("loss", np.nan) for own in each.values())
            return {
                name: value for name, value in scored.items() if not name.startswith("accuracy")
            }
        return scored

    def _summary(self, diverged_at: int, sums: Sums) -> dict[str, Json]:
        plan, arrays, together = self.plan, self.arrays, len(self.feed.seeds)
        scored = {part: self._scores(part, each) for part, each in sums.items()}
        counted = [h for h, each in arrays["heads"].items() if each["test"][:, 0].any()]
        status = "ok"
        if diverged_at >= 0:
            status = f"diverged at step {diverged_at}"
        elif not counted:
            status = "no targets in the test part"
        elif not all(np.isfinite(arrays["heads"][head]["test"][:, 1]).all() for head in counted):
            status = "diverged in the test part"
        if status.startswith("diverged"):
            # The worst scores, not NaN, which a mean would pass over.
            worst = {
                head: {
                    name: 0.0 if name == "accuracy" else np.inf for name in scores.NAMES[port.loss]
                }
                for head, port in self.ports.items()
            }
            for part in ("test", "validation")[: 1 + plan.split.validates]:
                scored[part] |= scores.of_heads(worst, plan.loss, len(worst) > 1)
        if set(plan.loss.values()) == {"cross_entropy"} and not plan.losses.class_weights:
            name = "bits_per_character" if plan.facts.is_text else "bits"
            for each in (scored["test"], scored["validation"]):
                each[name] = each["loss"] / len(self.ports) / np.log(2)
        optimum = plan.facts.optimum
        is_the_tasks_loss = [self.scalings[head] for head in self.ports] == [None]
        return {
            "status": status,
            **{f"{p}_{name}": value for p, each in scored.items() for name, value in each.items()},
            "optimum": optimum if optimum == 0 or (optimum and is_the_tasks_loss) else np.nan,
            "compile_seconds": float(arrays["compile_seconds"]),
            "run_seconds": float(arrays["run_seconds"]) / together,
            "seeds_together": together,
        }

    def _curve(self, diverged_at: int, steps_per_position: int) -> dict[str, np.ndarray]:
        counts, errors = np.stack([each["curve"] for each in self.arrays["heads"].values()]).T
        count, losses = counts.sum(axis=1), (errors / np.where(counts > 0, counts, 1)).sum(axis=1)
        ends = (
            -(-np.arange(1, len(count) + 1) * self.metrics.span // len(count)) * steps_per_position
        )
        losses = np.where(count == 0, np.nan, np.where(np.isfinite(losses), losses, np.inf))
        if diverged_at >= 0:
            losses[ends > diverged_at] = np.inf
        seconds = self.arrays["curve_seconds"] / len(self.feed.seeds)
        count = count if self.plan.losses.class_weights else count.round().astype(int)
        return {"step": ends, "seconds": seconds, "loss": losses, "count": count}

    def _predictions(self) -> dict[str, Json]:
        heads, widths = [], self.arrays.get("widths", {})
        for head, port in self.ports.items():
            are_ids = port.is_classes and self.feed.window(0, 1, 1).now.targets[head].ndim == 2
            own = self.arrays["heads"][head]["predictions"], widths.get(head), self.scalings[head]
            heads.append(predictions.predictions_of(self.plan, head, *own, are_ids))
        return predictions.side_by_side(heads)
