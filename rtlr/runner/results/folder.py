"""An experiment's folder: who owns it, and where each result lives. See docs/formats.md."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from rtlr._util import files
from rtlr._util.settings import Json, as_data, differences
from rtlr.storage.migrations import format_1

FORMAT = 3
ENSEMBLE = -1
"""The seed under which the mean of a run's seeds is filed."""
_WRITTEN = re.compile(
    r"(summary|curves|predictions|scores|network).*\.(csv|png|pdf|svg|md|tex)"
    r"|(horizons|confusion|test_files|differences)\.csv|(parts|confusion|residuals)\.(png|pdf|svg)"
    r"|records|models|checkpoints"
)


def _slug(label: str) -> str:
    """A file name that no other label has, on a file system that ignores letter case too."""
    plain = re.sub(r"[^a-z0-9_.]+", "-", label.lower()).strip("-.")[:60]
    return plain if plain == label else f"{plain}-{zlib.crc32(label.encode()):08x}".lstrip("-")


def _stem(label: str, seed: int) -> str:
    return f"{_slug(label)}-{'ensemble' if seed == ENSEMBLE else f'seed{seed}'}"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self._manifest = path, path / "experiment.json"

    def record(self, label: str, seed: int) -> Path:
        return self.path / "records" / f"{_stem(label, seed)}.json"

    def outputs(self, label: str, seed: int) -> Path:
        return self.record(label, seed).with_suffix(".npz")

    def model(self, label: str, seed: int) -> Path:
        return self.path / "models" / f"{_stem(label, seed)}.npz"

    @property
    def best_model(self) -> Path:
        return self.path / "models" / "best.npz"

    def checkpoint(self, label: str, seeds: list[int]) -> Path:
        return (
            self.path / "checkpoints" / f"{_slug(label)}-{zlib.crc32(str(seeds).encode()):08x}.npz"
        )

    def checkpoints(self) -> list[Path]:
        return list(self.path.glob("checkpoints/*.npz"))

    def begun(self, label: str) -> set[Path]:
        """The `checkpoint` of each of a run's groups that has one, or whose halves have."""
        group = re.compile(rf"({re.escape(_slug(label))}-[0-9a-f]{{8}})[ab]*")
        found = ((path, group.fullmatch(path.stem)) for path in self.checkpoints())
        return {path.with_stem(match[1]) for path, match in found if match}

    def manifest(self) -> dict[str, Json]:
        if not self._manifest.exists():
            raise ValueError(f"{self.path} holds no experiment: it has no {self._manifest.name}")
        manifest = _read_json(
            self._manifest, ("format",), "Restore it, or remove the folder and run it again"
        )
        if manifest["format"] > FORMAT:
            raise ValueError(
                f"{self.path} has format {manifest['format']}, from a newer rtlr; this one reads "
                f"up to {FORMAT}. Upgrade rtlr."
            )
        return format_1.settings(manifest) if manifest["format"] == 1 else manifest

    @property
    def is_before_format_3(self) -> bool:
        return self._manifest.exists() and self.manifest()["format"] < 3

    def is_finished(self, label: str, seed: int, with_outputs: bool = False) -> bool:
        paths = [self.model(label, seed), *[self.outputs(label, seed)] * with_outputs]
        return self.read_record(label, seed) is not None and all(map(Path.exists, paths))

    def read_record(self, label: str, seed: int) -> dict[str, Json] | None:
        path, remedy = (
            self.record(label, seed),
            "Delete it, and the same run trains that seed again",
        )
        if not path.exists():
            return None
        return _read_json(path, ("summary", "curve", "predictions"), remedy)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system holds the lock, and so lets go of it however the process ends."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        with files.errors_naming(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise ValueError(
                    f"{self.path} is in use by another run. Wait for that to end, or choose "
                    "another folder with --out."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def claim(self, manifest: dict[str, Json]) -> None:
        """Takes an unused folder, or one that holds the same experiment. Lock it first."""
        manifest = {"format": FORMAT} | manifest
        if not self._manifest.exists():
            self._check_unused()
        elif self._holds(manifest):
            for left_by_a_crash in self.path.rglob(f"*{files.PARTIAL}"):
                left_by_a_crash.unlink(missing_ok=True)
            return
        files.write_text(self._manifest, json.dumps(as_data(manifest), indent=1))

    def _check_unused(self) -> None:
        if taken := [p.name for p in self.path.glob("*") if _WRITTEN.fullmatch(p.name)]:
            raise ValueError(
                f"{self.path} already holds {taken[0]}, which is not from this experiment. "
                "Choose another folder with --out."
            )

    def _holds(self, manifest: dict[str, Json]) -> bool:
        """False if only the code differs, and the old code got nowhere."""
        stored, remedy = self.manifest(), "Choose another folder with --out, or remove this one."
        if found := next(differences(_identity(stored), _identity(manifest)), None):
            raise ValueError(f"{self.path} holds the results of another config ({found}). {remedy}")
        then, now = (manifest | stored)["code"], manifest["code"]
        changed = [name for name in then | now if then.get(name) != now.get(name)]
        if changed and any([*self.path.glob("records/*.json"), *self.checkpoints()]):
            raise ValueError(
                f"{self.path} holds the results of other code: {changed[0]}, or something that it "
                f"uses, has changed since. {remedy}"
            )
        return not changed


def _identity(manifest: dict[str, Json]) -> dict[str, Json]:
    return {
        "seeds": manifest["seeds"],
        "runs": {run["run"]: run["settings"] for run in manifest["runs"]},
    }


def _read_json(path: Path, keys: tuple[str, ...], remedy: str) -> dict[str, Json]:
    try:
        data = json.loads(path.read_text("utf-8"))
        for key in keys:
            data[key]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}). {remedy}.") from None
    return data
