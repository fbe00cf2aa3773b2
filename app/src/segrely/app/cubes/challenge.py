"""The model image as a BraTS challenge container: no arguments, `/input` to `/output`."""

from dataclasses import replace
from pathlib import Path

from segrely.app.cubes.description import CHALLENGE_PARAMETERS
from segrely.app.cubes.device import device_of_container
from segrely.app.pipeline.options import model_options, model_reader
from segrely.app.pipeline.predict import predict_folder
from segrely.core.errors import InputError
from segrely.schemas.parameters import ModelParameters, read_model_parameters
from segrely.schemas.predictors import PredictorSettings
from segrely.schemas.tasks import resolve_task


def segment(*, input_path: Path, output_path: Path, model_path: Path) -> None:
    """Write `CASE.nii.gz` for each case, and nothing else: the mask of all members together."""
    if not model_path.is_dir():
        raise InputError(
            model_path,
            "this image holds no weights.",
            "Mount nnU-Net results there, or make an image that holds them with `segrely "
            "benchmark build --challenge`.",
        )
    given = ModelParameters()
    if (model_path / CHALLENGE_PARAMETERS).is_file():
        given = read_model_parameters(model_path / CHALLENGE_PARAMETERS)
    # Mirroring takes eight times as long, and a challenge limits the time.
    running = replace(given, mirroring=False)
    task = resolve_task(cases=[input_path], read_model=model_reader(model_path, input_path))
    model = model_options(
        model_path, running, task, device=device_of_container(), pred_scheme=given.pred_scheme
    )
    predict_folder(
        input_path, output_path, model.opener(PredictorSettings()), masks_only=True, task=task
    )
