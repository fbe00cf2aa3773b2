"""Functions as models, and the entry point of their containers. See docs/other-models.md."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from segrely.app.cubes.description import MODEL
from segrely.app.cubes.entry import run_task
from segrely.app.pipeline.options import ModelOptions, runnable
from segrely.app.pipeline.predict import predict_folder
from segrely.core.runtime.files import PathLike
from segrely.model.cards.networks import CardedFunction, MemberFunction
from segrely.model.cards.python_models import MODULE_PREFIX, with_file_card
from segrely.schemas.cards import card_in, card_of
from segrely.schemas.documents import read_settings
from segrely.schemas.parameters import SAME_WEIGHTS, AdapterParameters, RunOptions, allowed
from segrely.schemas.predictors import PredictorSettings
from segrely.schemas.tasks import resolve_task

__all__ = ["MemberFunction", "main", "predict", "with_card"]


def with_card(member: MemberFunction, **card: Any) -> MemberFunction:
    """Say what a function expects and returns, as the card of a model's file does.

    Parameters
    ----------
    member : callable
        A function ``member(scans, spacing_mm)``.
    **card
        The keys of a card, such as `orientation`, `normalisation`, `patch` and `output`.

    Returns
    -------
    member : callable
        What `models` and `members` take, and what ``load_members`` may return.

    Examples
    --------
    >>> from segrely import app
    >>> from segrely.app import adapter
    >>> def logits(scans, spacing_mm):
    ...     return 4 * scans[[3, 3, 3]] - 6
    >>> member = adapter.with_card(logits, normalisation="zscore_nonzero", output="logits")
    >>> print(app.study("site-b", models=member, study="clean", out="bright-study"))
    bright-study/local/report.html
    """
    return CardedFunction(member, card_of(card, "with_card"))


def predict(
    data: PathLike,
    *,
    members: Sequence[MemberFunction],
    out: PathLike,
    mutual_information: bool = False,
    masks_only: bool = False,
    workers: int | None = None,
    task: PathLike | None = None,
    log_odds: bool = True,
    allow: str | Sequence[str] = (),
) -> Path:
    """Write masks and maps with a model that you give as functions.

    Parameters
    ----------
    data : path
        `SITE/data`, or any folder of cases.
    members : sequence of callable
        A function ``member(scans, spacing_mm)`` for each member or pass. It gets float32 scans of
        the shape (channels, i, j, k), not normalised, and returns the probabilities of the regions,
        or a softmax over the background and the labels, along the first axis. BraTS comes in LPS
        order. Other volumes that are stored another way need an orientation from `with_card`.
    out : path
        The folder for the predictions.
    mutual_information : bool
        Also write maps of the members' mutual information.
    masks_only : bool
        Write nothing but masks.
    workers : int, optional
        How many cases are in memory at once. Members are still called one at a time.
    task : path, optional
        A `dataset.json` or a task file. By default, the one with the cases, or else BraTS.
    log_odds : bool
        Store the maps as log-odds, which are smaller and rank sure voxels correctly. Without it,
        they hold 16-bit probabilities.
    allow : str or sequence of str
        `same-weights` lets two members return the very same probabilities.

    Returns
    -------
    out : Path
        The folder that was written.

    Raises
    ------
    InputError
        If a case cannot be read, or a member returns something other than probabilities.

    Examples
    --------
    This member calls whatever is bright in FLAIR a tumour, in all three regions.

    >>> import numpy as np
    >>> from segrely.app import adapter
    >>> def member(scans, spacing_mm):
    ...     flair = scans[3] / np.median(scans[3][scans[3] > 0])
    ...     return np.stack([np.clip(flair - 0.9, 0, 1)] * 3)
    >>> out = adapter.predict("new-cases", members=[member], out="bright")
    >>> min(out.glob("*.nii.gz")).name
    'Phantom-00000.nii.gz'
    """
    settled = resolve_task(task, cases=[Path(data)])
    options = RunOptions(allow=allowed(allow, [SAME_WEIGHTS]))
    model = ModelOptions(runnable(list(members)), options, task=settled, log_odds=log_odds)
    predict_folder(
        Path(data),
        Path(out),
        model.opener(PredictorSettings(mutual_information=mutual_information)),
        masks_only=masks_only,
        workers=workers,
        task=settled,
    )
    return Path(out)


def main(
    load_members: Callable[[Path, dict[str, Any]], Sequence[MemberFunction]],
    *,
    card: PathLike | None = None,
) -> None:
    """Serve as the entry point of a model's container, and run the task in `sys.argv`.

    Parameters
    ----------
    load_members : callable
        It gets the folder of the additional files and the parameters file's mapping, and returns
        the members, as `predict` takes them. The keys `masks_only`, `mutual_information`,
        `log_odds` and `allow` of that file are passed on to `predict`.
    card : path, optional
        The card of those members, which --model finds beside the script.

    Examples
    --------
    A container's script ends with ``adapter.main(load_members)``. Here we give it the arguments
    that MedPerf would.

    >>> import sys
    >>> from pathlib import Path
    >>> import numpy as np
    >>> from segrely.app import adapter
    >>> def load_members(additional_files, parameters):
    ...     return [lambda scans, spacing_mm: np.float32(scans[:3] > parameters["brighter_than"])]
    >>> _ = Path("parameters.yaml").write_text("brighter_than: 900")
    >>> sys.argv = ["model.py", "infer", "--data_path=new-cases", "--output_path=masks"]
    >>> sys.argv += ["--parameters_file=parameters.yaml", "--additional_files=model"]
    >>> adapter.main(load_members)
    >>> len(list(Path("masks").glob("*.nii.gz")))
    5
    """
    if str(getattr(load_members, "__module__", "")).startswith(MODULE_PREFIX):
        return  # The script was given as --model.

    def infer(
        *, data_path: Path, parameters_file: Path, additional_files: Path, output_path: Path
    ) -> None:
        parameters = read_settings(parameters_file, AdapterParameters)
        members = load_members(additional_files, parameters)
        if card is not None:
            members = [with_file_card(Path(card), card_in(Path(card)), each) for each in members]
        predict(
            data_path,
            members=members,
            out=output_path,
            mutual_information=parameters.get("mutual_information", False),
            masks_only=parameters.get("masks_only", False),
            log_odds=parameters.get("log_odds", True),
            # The key may also be the author's own, with a value of any type.
            allow=[SAME_WEIGHTS] * (SAME_WEIGHTS in str(parameters.get("allow"))),
        )

    run_task(MODEL, None, lambda name: infer)
