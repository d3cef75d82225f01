"""Unfolds `[[training.stages]]` into the settings of each stage."""

from rtlr._util.settings import Json
from rtlr.runner.config.build import ConfigError, check_keys, table, validated
from rtlr.runner.config.parts import field_names
from rtlr.runner.config.settings import merged
from rtlr.runner.config.training import Training

_OF_THE_START = ("start_from", "linear_start")
_OF_THE_TEST = ("test", "free_run")
_OF_THE_RUN = ("dtype", "validation_points", *_OF_THE_START, *_OF_THE_TEST)
_MOST = 100


def stages_of(settings: dict[str, Json]) -> list[dict[str, Json]]:
    """A run without stages has one. Only the last is scored."""
    shared = table(settings.get("training", {}), "training")
    if "stages" not in shared:
        return [settings]
    listed = validated(shared.pop("stages"), list[Json], "training.stages")
    if not 0 < len(listed) <= _MOST:
        raise ConfigError("training.stages", f"expected 1 to {_MOST} tables, got {len(listed)}")
    own_keys, stages = [key for key in field_names(Training) if key not in _OF_THE_RUN], []
    for i, written in enumerate(listed):
        own = table(written, path := f"training.stages[{i}]")
        own |= table(own.pop("training", {}), f"{path}.training")
        for key in set(own) & set(_OF_THE_RUN):
            raise ConfigError(
                f"{path}.{key}", "it is the same for all stages. Set it in [training]"
            )
        check_keys(own, [*own_keys, "optimizer"], path)
        optimizer = {"optimizer": own.pop("optimizer")} if "optimizer" in own else {}
        is_last = i == len(listed) - 1
        training = {k: v for k, v in shared.items() if is_last or k not in _OF_THE_TEST} | own
        stages.append(merged(settings, optimizer) | {"training": training})
    return stages
