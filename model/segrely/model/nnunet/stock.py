"""Running members through nnU-Net's own predictor, for what the engine does not cover."""

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segrely.core.errors import InputError
from segrely.core.image.foreground import CroppedScans
from segrely.core.image.volume import Array
from segrely.core.runtime.files import sha256_of
from segrely.core.task.schemes import Scheme
from segrely.core.task.task import Task
from segrely.model.nnunet import members, slices
from segrely.model.passes.members import Identity
from segrely.model.passes.plan import Pass
from segrely.model.passes.preprocessing import turn_to
from segrely.model.passes.samples import ScanArrays

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class StockMember(Identity):
    """A member that nnU-Net's own predictor runs."""

    channel_order: tuple[int, ...]
    # nnU-Net's predictors: those of a cascade's earlier stages, and then the member's own.
    stages: tuple[Any, ...]


def load_stock_members(
    checkpoints: Sequence[Path],
    device: torch.device,
    scheme: Scheme | None,
    task: Task,
    allow: Collection[str] = (),
) -> list[StockMember]:
    """Load and check an ensemble with nnU-Net. A cascade's earlier stages are no members."""
    log.warning(
        "Stock nnU-Net unpickles each checkpoint, which runs any code in it. "
        "Use --stock only for models that you trust."
    )
    loaded, earlier_stages = [], set()
    for path in checkpoints:
        channels, heads, head_order = members.read_dataset(path.parent.parent, scheme, task, allow)
        stages = _stages(path, device)
        earlier_stages |= {stage.resolve() for stage in list(stages)[:-1]}
        axes = tuple(stages[path].allowed_mirroring_axes or ())
        identity = path, sha256_of(path), heads, head_order, axes, False
        configuration = stages[path].configuration_manager.data_identifier.partition("_")[2]
        steps = members.read_postprocessing(path.parent.parent, heads, head_order, allow)
        own = configuration, steps, channels, tuple(stages.values())
        loaded.append(StockMember(*identity, *own))
    loaded = [member for member in loaded if member.checkpoint.resolve() not in earlier_stages]
    weights = [member.stages[-1].list_of_parameters[0] for member in loaded]
    members.require_an_ensemble(loaded, weights, allow)
    return loaded


def _stages(checkpoint: Path, device: torch.device) -> dict[Path, Any]:
    """A member's predictors by checkpoint, earliest first. A cascade's lie in sibling folders."""
    folder, fold = checkpoint.parent.parent, checkpoint.parent.name
    try:
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            predictor = nnUNetPredictor(device=device, allow_tqdm=False)
            # Its constructor turns autotuning on, and masks would then differ between runs.
            torch.backends.cudnn.benchmark = False
            predictor.initialize_from_trained_model_folder(str(folder), [fold.partition("_")[2]])
    except Exception as error:
        raise InputError(checkpoint, *_why_not_loaded(error)) from error
    previous = predictor.configuration_manager.previous_stage_name
    if previous is None:
        return {checkpoint: predictor}
    earlier = folder.with_name(f"{folder.name.rpartition('__')[0]}__{previous}")
    earlier = earlier / fold / checkpoint.name
    if not earlier.is_file():
        cause = f"it is missing, and is the first stage of the cascade {folder.name}."
        raise InputError(earlier, cause, "Keep both stages' folders side by side.")
    return _stages(earlier, device) | {checkpoint: predictor}


def _why_not_loaded(error: Exception) -> tuple[str, str]:
    """The cause and the fix. In its search for a trainer nnU-Net imports all, and any may fail."""
    said = f"{type(error).__name__}: {str(error)[:400]}"
    frames = traceback.extract_tb(error.__traceback__)
    if modules := [frame.filename for frame in frames if frame.name == "<module>"]:
        cause = f"an import failed in {modules[-1]} while stock nnU-Net loaded it ({said})."
        return cause, "Install or mend that package; torchvision, for one, must match torch."
    if "state_dict" in said:
        cause = f"its weights do not fit stock nnU-Net's network, perhaps for a prefix ({said})."
        return cause, "Leave out --stock, or save the weights of the network without its wrapper."
    fix = "Check that its folder is whole, and that nnUNetv2_predict runs it."
    if re.search("trainer|network", said, re.IGNORECASE):
        fix = "Install its custom trainer or network, or name their folder in nnUNet_extTrainer."
    return f"stock nnU-Net cannot load it ({said}).", fix


class StockRunner:
    """The `Runner` of nnU-Net's own predictor."""

    variant, home = "stock", torch.device("cpu")

    def __init__(self, loaded: Sequence[StockMember], device: torch.device) -> None:
        self._members, self.device = loaded, device

    def logits(self, scans: ScanArrays, passes: Sequence[Pass]) -> Iterator[torch.Tensor]:
        """For each pass, (head, k, j, i) on the crop."""
        crop = scans.crop
        for each in passes:
            member = self._members[each.member]
            heads = torch.from_numpy(_probabilities(member, crop, mirroring=len(each.flips) > 1))
            heads = heads[list(member.head_order)].clamp_(min=torch.finfo(heads.dtype).tiny)
            # Logits that give these probabilities back.
            yield heads.logit(eps=1e-7) if member.heads.are_regions else heads.log()

    def back_off(self) -> bool:
        """Decline, since nnU-Net has its own way around a lack of memory."""
        return False


def _probabilities(member: StockMember, crop: CroppedScans, *, mirroring: bool) -> Array:
    """Predict (head, k, j, i) on the crop. nnU-Net gets the whole grid, and crops in its way."""
    scans = [crop.on_grid(channel).values().T for channel in member.channel_order]
    plans, task = member.stages[-1].plans_manager.plans, member.heads.task
    is_ras = plans["image_reader_writer"].endswith("WithReorient")
    stored = task.orientation or crop.grid.stored_codes or "LPS"
    along, flipped = turn_to("RAS" if is_ras else stored)
    turn = tuple(3 - axis for axis in flipped)
    order = (0, *(3 - axis for axis in reversed(along)))
    image, mask = np.flip(np.stack(scans), turn).transpose(order), None
    spacing = [crop.grid.spacing_mm[axis] for axis in reversed(along)]
    if slices.reads_pixels(plans, of_photos=task.is_of_photos):
        spacing = slices.PICTURE_SPACING
    for stage in member.stages:
        stage.use_mirroring = mirroring
        previous = None if mask is None else mask[None].astype(np.int8)
        properties = {"spacing": spacing}
        # It announces its resampling on standard output, which holds only the result's path.
        with contextlib.redirect_stdout(io.StringIO()):
            mask, heads = stage.predict_single_npy_array(image, properties, previous, None, True)
    heads = heads.transpose(np.argsort(order))
    return np.ascontiguousarray(np.flip(heads, turn)[:, *crop.foreground.box[::-1]], np.float32)
