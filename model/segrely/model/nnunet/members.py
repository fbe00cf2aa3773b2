"""Loading the members of an ensemble from stock nnU-Net v2 results folders."""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from segrely.core.errors import InputError
from segrely.core.runtime.files import read_text, sha256_of
from segrely.core.task.brats import CHANNELS, channel_named
from segrely.core.task.descriptions import in_channel_order, task_of
from segrely.core.task.schemes import Scheme, scheme_under
from segrely.core.task.task import Task
from segrely.model.nnunet import network, slices
from segrely.model.nnunet.dropout import make_seeded
from segrely.model.nnunet.folders import find_checkpoints
from segrely.model.nnunet.heads import read_heads, read_task_heads
from segrely.model.passes.heads import Heads
from segrely.model.passes.members import Identity, Member, require_same_heads
from segrely.model.passes.postprocessing import Steps, read_steps
from segrely.schemas.parameters import CUSTOM_TRAINER, LABEL_NAMES, NO_POSTPROCESSING, SAME_WEIGHTS
from segrely.schemas.tasks import require_same_outputs

# nnU-Net's own trainers. They change the schedule, loss or augmentation; BN's norm is known below.
STOCK_TRAINER = (
    r"nnUNetTrainer(_?(\d+ep(ochs?)?|NoMirroring|onlyMirror01|NoDA|DA5|(DA)?(Seg)?[oO]rd0|BN"
    r"|(Vanilla)?Ada[mn](\den\d)?|CosAnneal|(CE|Dice|DiceCE|DiceTopK10|Topk10)Loss(LS01)?|noSmooth"
    r"|NoDeepSupervision|noDummy2DDA|probabilisticOversampling(_\d+)?|warmup|Benchmark"
    r"|noDataLoading))*"
)

Weights = Mapping[str, torch.Tensor]

log = logging.getLogger(__name__)


def load_members(
    models: Sequence[Path], *, scheme: Scheme | None = None, task: Task, allow: Collection[str] = ()
) -> list[Member]:
    """Load and check an ensemble. `scheme` tells what label values mean, where names do not."""
    with ThreadPoolExecutor(1) as hashing:
        members = [
            _load_member(path, hashing.submit(sha256_of, path), scheme, task, allow)
            for path in find_checkpoints(models)
        ]
    require_an_ensemble(members, [member.network.state_dict() for member in members], allow)
    return members


def require_an_ensemble(
    members: Sequence[Identity], weights: Sequence[Weights], allow: Collection[str]
) -> None:
    """Stop for members whose outputs cannot be averaged, or whose weights are the same."""
    require_same_heads(members)
    if len(names := sorted({member.configuration for member in members})) > 1:
        log.warning("The ensemble joins the configurations %s.", " and ".join(names))
    for (twin, theirs), (member, own) in combinations(zip(members, weights, strict=True), 2):
        if SAME_WEIGHTS not in allow and _are_same(own, theirs):
            raise InputError(
                member.checkpoint,
                f"it has the same weights as the member {twin.checkpoint}, so the ensemble's "
                "disagreement would be understated.",
                f"Give each member once. If you mean it, give --allow {SAME_WEIGHTS}.",
            )


def _are_same(ours: Weights, theirs: Weights) -> bool:
    """Compare in float16, so that a copy in half precision is still the same."""
    return len(ours) == len(theirs) and all(
        torch.equal(one.half(), other.half())
        for one, other in zip(ours.values(), theirs.values(), strict=True)
    )


def read_dataset(
    folder: Path, scheme: Scheme | None, task: Task, allow: Collection[str] = ()
) -> tuple[tuple[int, ...], Heads, tuple[int, ...]]:
    """Read the order of the channels, the heads, and their order from `dataset.json`."""
    path = folder / "dataset.json"
    scheme_under(task, scheme, "--pred-scheme")
    with _description(path) as dataset:
        if not task.has_schemes:
            return tuple(range(len(task.roles))), *read_task_heads(dataset, task, path)
        if len(dataset["channel_names"]) != len(CHANNELS):
            require_same_outputs(path, task_of(dataset, path), task)
        heads = read_heads(dataset, scheme, path, trusts_names=LABEL_NAMES not in allow)
        return channel_order(dataset["channel_names"], path), *heads


def read_postprocessing(
    folder: Path, heads: Heads, head_order: Sequence[int], allow: Collection[str]
) -> Steps:
    """The post-processing that nnU-Net chose for a results folder, unless it is turned off."""
    if NO_POSTPROCESSING in allow:
        return ()
    with _description(folder / "dataset.json") as dataset:
        values = dataset["regions_class_order"] if heads.are_regions else head_order
        return read_steps(folder, dict(zip(values, heads.labels, strict=True)))


def _load_member(
    path: Path, sha256: Future[str], scheme: Scheme | None, task: Task, allow: Collection[str]
) -> Member:
    folder = path.parent.parent
    channels, heads, head_order = read_dataset(folder, scheme, task, allow)
    checkpoint = network.read_checkpoint(path)
    plans_path = folder / "plans.json"
    with _description(plans_path) as plans:
        configuration = network.resolve_configuration(plans, checkpoint.configuration, plans_path)
        preprocessing = network.planned_preprocessing(plans, configuration, channels, task)
        architecture = configuration["architecture"]
        # nnUNetTrainerBN changes the network, and leaves the plans as they are.
        if any(key.endswith(".running_mean") for key in checkpoint.weights):
            norm = {"norm_op": "torch.nn.BatchNorm3d"}
            architecture = architecture | {"arch_kwargs": architecture["arch_kwargs"] | norm}
        with _WithoutInitialValues():
            module = network.build_network(architecture, len(channels), len(head_order), plans_path)
    weights, mirror_axes = checkpoint.weights, checkpoint.mirror_axes
    if slices.is_2d(configuration):
        weights, mirror_axes = slices.deep_weights(weights), tuple(1 + a for a in mirror_axes)
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            path,
            f"its weights do not fit the network that {plans_path} describes: "
            f"{str(error).splitlines()[1].strip()[:200]}",
            "Use the plans.json and dataset.json of the same training. A trainer that builds its "
            "own network needs --stock.",
        ) from error
    if CUSTOM_TRAINER not in allow and not re.fullmatch(STOCK_TRAINER, checkpoint.trainer):
        raise InputError(
            path,
            f"its trainer {checkpoint.trainer!r} is not nnU-Net's own. The network is built from "
            "plans.json, so a change such as another activation would be missed.",
            f"If that trainer keeps the plans' network, give --allow {CUSTOM_TRAINER}. If not, "
            "give --stock.",
        )
    return Member(
        checkpoint=path,
        sha256=sha256.result(),
        network=module.eval().requires_grad_(False),
        preprocessing=preprocessing,
        patch_size=tuple(configuration["patch_size"]),
        mirror_axes=mirror_axes,
        has_dropout=make_seeded(module),
        heads=heads,
        head_order=head_order,
        configuration=checkpoint.configuration,
        postprocessing=read_postprocessing(folder, heads, head_order, allow),
    )


class _WithoutInitialValues(TorchFunctionMode):
    """Keeps this thread's new layers from drawing weights, all of which a checkpoint replaces."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.uniform_):
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def _description(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's content. Whatever nnU-Net's code finds wrong in it is blamed on that file."""
    try:
        yield json.loads(read_text(path))
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        cause = f"it is not a usable nnU-Net v2 {path.name} ({type(e).__name__}: {e})."
        fix = "Use the file that training put in the results folder."
        raise InputError(path, cause, fix) from e


def channel_order(channel_names: Mapping[str, str], path: Path) -> tuple[int, ...]:
    """For each input of the network, the index of its scan in `CHANNELS`."""
    names = [str(name) for name in in_channel_order(channel_names)]
    order = tuple(CHANNELS.index(channel) for channel in map(channel_named, names) if channel)
    if len(names) != len(CHANNELS) or len(set(order)) != len(CHANNELS):
        raise InputError(
            path,
            f"its channel_names {names} are not the four BraTS scans.",
            f"Use a four-channel model, with each channel named one of {', '.join(CHANNELS)}. For "
            "another task, give --task.",
        )
    return order
