"""A model's fields as the settings and the arrays of a file, and back. See docs/formats.md."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from rtlr._util.settings import Json
from rtlr.forecast.scaling import Scaling
from rtlr.forecast.spec import Spec
from rtlr.network.graph import graph_of
from rtlr.network.layers.base import Layer
from rtlr.network.network import Network
from rtlr.storage.archive import Archive, Arrays, FilePath, read_archive
from rtlr.storage.description import description_of, layer_from, network_from
from rtlr.storage.meaning import arrays_of, restored
from rtlr.storage.migrations import format_2
from rtlr.storage.names import Unread

STREAM_STATE = "stream state"


def contents(net: Network, **model: PyTree) -> tuple[dict[str, Json], Arrays]:
    members, spec = model["members"], model["spec"]
    about = {
        "network": description_of(net),
        "dtype": model["params"].dtype.name,
        "input_scaling": model["input_scaling"],
        "target_scaling": model["target_scaling"],
        "notes": json.loads(json.dumps(model["notes"])),
        "spec": spec and spec.as_json(),
    }
    if members:
        about["shares"] = model["shares"] or [1 / len(members)] * len(members)
    arrays = arrays_of(net, {"params": model["params"], "members": members})
    for i, state in enumerate(model["optimizer_states"]):
        arrays |= {f"optimizers/{i}/{name}": array for name, array in state.items()}
    return about, arrays


def read(path: FilePath, net: Network | None) -> dict[str, PyTree]:
    archive = _archive_of(path)
    about, dtype, file = archive.about, archive.check_dtype(), Unread(path, archive.arrays)
    try:
        spec = _spec_in(archive)
        built = net or network_from(about["network"])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if net is not None:
        archive.check_same({"network": description_of(net)})
    like = jax.tree.map(lambda leaf: leaf.update(dtype=dtype), graph_of(built).params)
    shares = tuple(about.get("shares", ()))
    weights = restored(built, {"params": like, "members": (like,) * len(shares)}, file)
    states = [_under(file, f"optimizers/{i}") for i in range(len(shares) or 1)]
    file.check_all_taken()
    return jax.tree.map(jnp.asarray, weights) | {
        "net": built,
        "notes": about["notes"],
        "shares": shares,
        "spec": spec,
        "optimizer_states": tuple(states) if all(states) else (),
        **{key: _scalings_from(about[key]) for key in ("input_scaling", "target_scaling")},
    }


def layer_in(path: FilePath, name: str) -> Layer | None:
    entries = _archive_of(path).about["network"]["layers"]
    return next((layer_from(entry) for entry in entries if entry["name"] == name), None)


def _archive_of(path: FilePath) -> Archive:
    if os.path.isdir(path):
        raise ValueError(f"model: expected a file, such as {path}/models/RUN-seed0.npz")
    archive = read_archive(path, "model", STREAM_STATE)
    if archive.holds == "model":
        return archive
    if "model" not in archive.about:
        raise ValueError(
            f"{path} is a stream's state from an earlier release, which does not hold its model. "
            "Run `rtlr stream` with it once, on any rows or on none"
        )
    arrays = _under(Unread(path, archive.arrays), "model")
    return Archive(path, archive.format, "model", archive.about["model"], arrays)


def _spec_in(archive: Archive) -> Spec | None:
    if archive.format < 3:
        notes = archive.about["notes"]
        return Spec.from_notes(notes) if format_2.are_the_runners(notes) else None
    return archive.about["spec"] and Spec.from_data(archive.about["spec"])


def _under(file: Unread, prefix: str) -> Arrays:
    return {name.removeprefix(f"{prefix}/"): file.take(name) for name in file.under(prefix)}


def _scalings_from(stored: Json) -> Json:
    if stored is None:
        return None
    if isinstance(stored.get("kind"), str):
        return Scaling(np.array(stored["mean"]), np.array(stored["deviation"]))
    return {layer: _scalings_from(each) for layer, each in stored.items()}
