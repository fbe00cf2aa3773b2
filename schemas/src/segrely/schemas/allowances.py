"""The values of `--allow`. Each lifts one stop, for a user who means what it guards against."""

from collections.abc import Sequence

from segrely.core.errors import InputError

OF_MODELS = SAME_WEIGHTS, CUSTOM_TRAINER, NO_POSTPROCESSING, LABEL_NAMES, UNRELATED_NAMES = (
    "same-weights",
    "custom-trainer",
    "no-postprocessing",
    "wrong-label-names",
    "unrelated-names",
)
OF_SCORES = UNFIT_LABELS, VOXEL_UNITS = "unfit-labels", "voxel-units"
OF_FILES = LOOSE_PAIRS, MAP_SCALE = "loose-pairs", "map-scale"


def allowed(given: str | Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """The option's values, in the order of those that the command knows."""
    names = {given} if isinstance(given, str) else set(given)
    for name in sorted(names - set(known)):
        cause = f"{name!r} is unknown to this command."
        raise InputError("--allow", cause, f"Give {', '.join(known)}.")
    return tuple(name for name in known if name in names)
