"""The cubes' five tasks and a challenge's one. Arguments are named as MedPerf names the mounts."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segrely.app.cubes.description import NEEDS_GPU, PARAMETERS_FILE, REQUIREMENTS_FILE
from segrely.app.cubes.members import models_in
from segrely.app.pipeline.options import ModelOptions, cohort_and_study, model_options, model_reader
from segrely.app.pipeline.predict import predict_folder
from segrely.app.pipeline.training_cases import ALLOWED, splits_of
from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text, write_in_place
from segrely.metrics.disclosure.cohort_statistics import prepared_statistics
from segrely.model import sources
from segrely.schemas import parameters
from segrely.schemas.documents import yaml_text
from segrely.schemas.parameters import (
    ModelParameters,
)
from segrely.schemas.predictions.folder import declared_scheme
from segrely.schemas.predictions.map_files import require_confined
from segrely.schemas.predictors import PredictorSettings
from segrely.schemas.prepared import is_prepared, read_index
from segrely.schemas.results.run_records import PrepReport, Stage
from segrely.schemas.results.submission import SUBMISSION_FILE
from segrely.schemas.study import PRESETS, load_study
from segrely.schemas.tasks import resolve_task

_SECONDS_BETWEEN_REPORTS = 5.0
_ONNX_ON_CPU = "this image runs a model with an ONNX file only on the CPU."

log = logging.getLogger(__name__)


def prepare(
    *,
    data_path: Path,
    labels_path: Path,
    parameters_file: Path,
    output_path: Path,
    output_labels_path: Path,
    report_file: Path,
) -> None:
    """Prepare a cohort, and keep a report of each case's stage for MedPerf to send."""
    from segrely.app.pipeline.prepare import prepare_site

    stages: dict[str, Stage] = {}
    lock, written_at = threading.Lock(), 0.0

    def write_report() -> None:
        nonlocal written_at
        write_in_place(report_file, yaml_text(PrepReport.of(stages)))
        written_at = time.monotonic()

    def report(stage: Stage, cases: Sequence[str]) -> None:
        with lock:
            stages.update(dict.fromkeys(cases, stage))
            # Writing it for each case would take time in the square of their number.
            if time.monotonic() - written_at >= _SECONDS_BETWEEN_REPORTS:
                write_report()

    # MedPerf would otherwise send the report of an earlier attempt.
    write_report()
    cohort, study = cohort_and_study(data_path, labels_path, study=parameters_file)
    try:
        prepare_site(
            cohort, output_path, output_labels_path, study, on_stage=report, unattended=True
        )
    finally:
        with lock:
            write_report()


def sanity_check(*, data_path: Path, labels_path: Path, parameters_file: Path) -> None:
    """Check that the prepared data are whole, and of the benchmark's study."""
    from segrely.prep.samples import verify_prepared

    preparation, cases = read_index(labels_path)
    preparation.require_for(load_study(parameters_file, preparation.study.task), labels_path)
    verify_prepared(data_path, labels_path, cases, preparation.study.task)


def statistics(
    *, data_path: Path, labels_path: Path, parameters_file: Path, output_path: Path
) -> None:
    """Write the counts of the prepared data, which every user of the server can read."""
    preparation, cases = read_index(labels_path)
    study = load_study(parameters_file, preparation.study.task)
    preparation.require_for(study, labels_path)
    sent = prepared_statistics(preparation, cases, study.min_cases)
    write_in_place(output_path, yaml_text(sent))
    log.info(
        "Every user of the server will be able to read these statistics: %s", sent.as_document()
    )


def infer(
    *, data_path: Path, parameters_file: Path, additional_files: Path, output_path: Path
) -> None:
    """Predict every sample with the weights in `additional_files`."""
    given = parameters.read_model_parameters(parameters_file)
    model = _model_in(additional_files, given, data_path)
    try:
        predict_folder(
            data_path,
            output_path,
            # Leaving the GPU in mid-run would escape `max_cpu_hours`.
            model.opener(given, may_use_cpu=False),
            masks_only=given.masks_only,
            max_cpu_hours=given.max_cpu_hours,
            splits=splits_of(model),
            task=model.task,
        )
    except InputError as error:
        if str(error.source) == "max_cpu_hours" and _has_onnx(model.sources):
            error.fix = f"Use more cores, or ask its owner for a higher limit: {_ONNX_ON_CPU}"
        if isinstance(error.__cause__, ModuleNotFoundError):
            error.fix = (
                f"Its owner must list that package in a {REQUIREMENTS_FILE} beside the file, and "
                "build again."
            )
        raise


def evaluate(
    *,
    predictions: Path,
    labels: Path,
    parameters_file: Path,
    output_path: Path,
    local_outputs_path: Path,
) -> None:
    """Score the predictions, and write the submission to `output_path`. All else stays local."""
    from segrely.app.pipeline.evaluate import evaluate_folder
    from segrely.app.pipeline.label_sets import open_labels
    from segrely.app.pipeline.publish import ResultsFolder

    require_confined(predictions)
    prepared_for = read_index(labels)[0].study if is_prepared(labels) else PRESETS["clean"]
    given = parameters.read_metrics_parameters(parameters_file, prepared_for)
    label_set = open_labels(labels, given.study, None, given.study.task)
    results = ResultsFolder(local_outputs_path, local=".")
    # With --ignore-model-errors, MedPerf asks for the scores of a model that stopped halfway.
    evaluate_folder(
        predictions,
        label_set,
        results,
        label_set.study,
        # One benchmark serves many models, so a model's own word comes first.
        pred_scheme=declared_scheme(predictions, given.study.task) or given.pred_scheme,
        workers=None,
        may_be_unfinished=True,
        # The model's own manifest names them, so a stop would let it escape its scores.
        training_cases=ALLOWED,
        allow=given.allow,
    )
    write_in_place(output_path, read_text(local_outputs_path / SUBMISSION_FILE))
    log.info("No result is sent yet. Read privacy.html and report.html in the local outputs first.")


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
    if (model_path / PARAMETERS_FILE).is_file():
        given = parameters.read_model_parameters(model_path / PARAMETERS_FILE)
    # Mirroring takes eight times as long, and a challenge limits the time.
    model = _model_in(model_path, replace(given, mirroring=False), input_path)
    opener = model.opener(PredictorSettings())
    predict_folder(input_path, output_path, opener, masks_only=True, task=model.task)


def _model_in(folder: Path, given: ModelParameters, data: Path) -> ModelOptions:
    models = models_in(folder)
    task = resolve_task(cases=[data], read_model=model_reader(models, data))
    if _has_onnx(models):
        if os.environ.get(NEEDS_GPU):
            raise InputError(NEEDS_GPU, _ONNX_ON_CPU, "Run it without a GPU.")
        # Its nnU-Nets too, so that the record's one device is true of every member.
        device = "cpu"
    else:
        device = device_of_container() if sources.nnunets_in(models) else "auto"
    return model_options(models, given, task, device=device, pred_scheme=given.pred_scheme)


def _has_onnx(models: Sequence[sources.ModelSource]) -> bool:
    return sources.ONNX in map(sources.kind_of, models)


def device_of_container() -> str:
    """Choose the device. MedPerf mounts the driver only if it asked for a GPU, and says no more."""
    from segrely.model.device.devices import is_gpu_given

    return "cuda" if os.environ.get(NEEDS_GPU) or is_gpu_given() else "auto"
