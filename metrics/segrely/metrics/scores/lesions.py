"""Lesion-wise scores: by the rule of BraTS 2023, and matched one to one as in brats-evaluation."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from segrely.core.image.volume import Array, spanned_axes
from segrely.core.task.task import LesionRule
from segrely.metrics.scores.distances import SurfaceDistances
from segrely.metrics.scores.masks import MaskPair
from segrely.metrics.scores.surfaces import SurfaceParts, meeting_pairs

# Where each class of lesion size starts.
_SIZES_FROM_MM3 = {"small": 0.0, "medium": 100.0, "large": 1000.0}
_LEAST_DICE = 1e-6


def lesion_scores(
    pair: MaskPair, rule: LesionRule, penalty_mm: float
) -> tuple[dict[str, float], float]:
    """Score by the rule of 2023. Also bound the HD95 from the whole reference to the prediction."""
    lesions = pair.reference.lesions(rule.dilation)
    zones, parts = lesions.zones.components, pair.prediction.components
    lesion_sizes, part_sizes = lesions.sizes, parts.sizes
    zone, part, _ = meeting_pairs(zones, parts, lesions.zones.shared_with(pair.prediction))
    overlaps = zones.sizes_of(pair.both)

    is_scored = lesion_sizes * pair.voxel_mm3 > rule.ignored_up_to_mm3
    is_touched = np.bincount(zone, minlength=zones.count + 1) > 0
    false_sizes = np.delete(part_sizes, np.append(part, 0))
    found = np.flatnonzero(is_scored & is_touched)
    matches = [part[slice(*np.searchsorted(zone, [number, number + 1]))] for number in found]
    dice = [
        2 * overlaps[number] / (lesion_sizes[number] + part_sizes[touching].sum())
        for number, touching in zip(found, matches, strict=True)
    ]
    hd95 = []
    if found.size and zones.count == 1 and not false_sizes.size:
        hd95 = [pair.element_distances.directed_hd95()]
    elif found.size:
        predicted = SurfaceParts(pair.prediction.elements, parts)
        for number, touching, overlap in zip(found, matches, dice, strict=True):
            surfaces = lesions.surfaces.of([int(number)]), predicted.of(touching.tolist())
            distances = SurfaceDistances(*surfaces, pair.spacing_mm) if overlap < 1 else None
            hd95.append(distances.directed_hd95() if distances else 0.0)
    missed_sizes = lesion_sizes[is_scored & ~is_touched]
    counts = _lesion_counts(lesion_sizes[found], missed_sizes, false_sizes, pair.voxel_mm3)
    failures = counts["fp"] + counts["fn"]
    total = found.size + failures
    scores = {
        "lesion_dice": math.fsum(dice) / total if total else 1.0,
        "lesion_hd95": (math.fsum(hd95) + penalty_mm * failures) / total if total else 0.0,
        **counts,
        "f1": counts["f1"] if total else 1.0,
    }
    return scores, hd95[0] if hd95 and zones.count == 1 else math.inf


def _lesion_counts(found: Array, missed: Array, false: Array, voxel_mm3: float) -> dict[str, float]:
    """Count lesions, from the voxels of each that was found, missed or invented."""
    total = 2 * found.size + missed.size + false.size
    counts = {
        "tp": found.size,
        "fp": false.size,
        "fn": missed.size,
        "f1": 2 * found.size / total if total else math.nan,
        "fp_volume_mm3": int(false.sum()) * voxel_mm3,
    }
    for outcome, sizes in (("tp", found), ("fn", missed)):
        classes = np.searchsorted([*_SIZES_FROM_MM3.values()], sizes * voxel_mm3, side="right") - 1
        for index, name in enumerate(_SIZES_FROM_MM3):
            counts[f"{outcome}_{name}"] = int(np.count_nonzero(classes == index))
    return counts


def matched_lesion_scores(pair: MaskPair, in_mm: SurfaceDistances | None) -> dict[str, float]:
    """Score the matched components. `in_mm` are the whole masks' distances, if at hand."""
    lesions, parts = pair.reference.instances, pair.prediction.instances
    lesion_sizes, part_sizes = lesions.sizes, parts.sizes
    lesion, part, overlap = meeting_pairs(lesions, parts, pair.both)
    dice = 2 * overlap / (lesion_sizes[lesion] + part_sizes[part])
    lesion, part, dice = (values[dice >= _LEAST_DICE] for values in (lesion, part, dice))
    chosen = best_matching(lesion, part, dice)
    lesion, part, dice = lesion[chosen], part[chosen], dice[chosen]
    # The official package applies the spacing in reverse order, and so we do.
    axes = spanned_axes(pair.reference.flat_axis)
    turned = {a: pair.spacing_mm[b] for a, b in zip(axes, axes[::-1], strict=True)}
    spacing = tuple(turned.get(axis, pair.spacing_mm[axis]) for axis in range(3))

    def distances() -> Iterator[SurfaceDistances | None]:
        if in_mm and lesions.count == parts.count == 1 and spacing == pair.spacing_mm:
            yield in_mm
            return
        ours, theirs = map(SurfaceParts, pair.borders, (lesions, parts))
        for a, b, score in zip(lesion, part, dice, strict=True):
            yield None if score == 1 else SurfaceDistances(ours.of([a]), theirs.of([b]), spacing)

    if chosen.size:
        measured = [
            (each.balanced_nsd(min(turned.values())), each.pooled_hd95()) if each else (1.0, 0.0)
            for each in distances()
        ]
        means = [math.fsum(values) / chosen.size for values in (dice, *zip(*measured, strict=True))]
    else:
        means = [0.0, 0.0, math.inf] if any(pair.sizes) else [math.nan] * 3
    missed = np.delete(lesion_sizes, np.append(lesion, 0))
    false = np.delete(part_sizes, np.append(part, 0))
    scores = {"lesion_dice": means[0], "lesion_hd95": means[2], "lesion_nsd": means[1]}
    return scores | _lesion_counts(lesion_sizes[lesion], missed, false, pair.voxel_mm3)


def best_matching(rows: Array, columns: Array, weights: Array) -> Array:
    """The indices of the edges that share no end and have the largest sum of weights."""
    left, chosen = np.arange(weights.size), []
    while left.size:
        # An edge that outweighs the best other edges at both its ends together is always right.
        rivals = sum(_best_other(ends[left], weights[left]) for ends in (rows, columns))
        sure = left[weights[left] > rivals]
        if not sure.size:
            chosen.append(_assigned(left, rows, columns, weights))
            break
        chosen.append(sure)
        left = left[~np.isin(rows[left], rows[sure]) & ~np.isin(columns[left], columns[sure])]
    return np.sort(np.concatenate([left[:0], *chosen]))


def _best_other(ends: Array, weights: Array) -> Array:
    """For each edge, the largest weight of another with the same end, or 0."""
    order = np.lexsort((-weights, ends))
    is_first = np.diff(ends[order], prepend=-1) != 0
    ranked = weights[order]
    second = np.append(np.where(is_first[1:], 0, ranked[1:]), 0)
    best = np.empty_like(weights)
    best[order] = np.where(is_first, second, ranked[is_first][np.cumsum(is_first) - 1])
    return best


def _assigned(edges: Array, rows: Array, columns: Array, weights: Array) -> Array:
    # Imported here, as that takes longer than scoring a case, and few cases get this far.
    from scipy import optimize, sparse

    ends = rows[edges], columns[edges] + rows.max() + 1
    size = int(ends[1].max()) + 1
    graph = sparse.coo_array((weights[edges], ends), shape=(size, size))
    cluster_of = sparse.csgraph.connected_components(graph, directed=False)[1][ends[0]]
    clusters = defaultdict(list)
    for cluster, edge in zip(cluster_of.tolist(), edges.tolist(), strict=True):
        clusters[cluster].append(edge)
    chosen = []
    for members in clusters.values():
        row, column = (np.unique(e[members], return_inverse=True)[1] for e in (rows, columns))
        edge_at = np.full((row.max() + 1, column.max() + 1), -1)
        edge_at[row, column] = members
        best = optimize.linear_sum_assignment(np.where(edge_at < 0, 0, -weights[edge_at]))
        chosen += [edge for edge in edge_at[best] if edge >= 0]
    return np.array(chosen, np.intp)
