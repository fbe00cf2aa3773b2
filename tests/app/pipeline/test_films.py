import gzip

import nibabel as nib
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from segrely import app
from segrely.app.pipeline.film_shelf import FilmShelf
from segrely.core.image.boxes import Crop
from segrely.core.task.brats import BRATS
from segrely.metrics.case.films import MOST_BYTES, FilmMaker, Rank, in_the_running, shown_cases
from segrely.metrics.case.records import GroundTruth
from segrely.report.viewer.interactive import viewer_page
from segrely.schemas.predictions import Prediction
from segrely.schemas.study import PRESETS
from tests.helpers import drawing_figures, volume

SCORE = st.sampled_from([0.1, 0.2, 0.3, 0.4, 0.5])


def voxels(packed):
    return np.asarray(nib.Nifti1Image.from_bytes(gzip.decompress(packed.tobytes())).dataobj)


def shelved(results):
    folder = results / "local/.work"
    return FilmShelf(folder, [path.stem for path in folder.glob("*.case")]).shown()


@given(st.lists(st.tuples(SCORE, st.integers(0, 1), SCORE), max_size=40))
def test_dropping_films_on_the_way_loses_none_that_is_shown(scores):
    ranks, kept = [Rank(s[0], s[1:], "clean", str(n)) for n, s in enumerate(scores)], set()
    for rank in ranks:
        kept = in_the_running([*kept, rank])
    assert len(kept) <= 9
    assert shown_cases(list(kept)) == shown_cases(ranks)


def test_the_surest_failure_is_the_one_that_a_film_opens_on():
    labels = np.ones((3, 3, 3), np.uint8)
    maker = FilmMaker("a", GroundTruth(Crop(labels), volume(labels).grid), PRESETS["standard"])
    samples = [("clean", 0.9, 0.01), ("blur", 0.1, 0.3), ("bias", 0.4, 0.02), ("noise", 0.8, 0.0)]
    for condition, dice, uncertainty in samples:
        maker.add(condition, Prediction(Crop(labels)), dice, uncertainty)
    assert maker.rank() == Rank(0.9, (0, 0.02), "bias", "a")


def test_pure_noise_stays_within_the_size():
    random, shape = np.random.default_rng(0), (160, 160, 160)
    noise = Crop(random.integers(256, size=shape, dtype=np.uint8))
    labels, grid = Crop(noise.values % 4), volume(noise.values).grid
    maker = FilmMaker("a", GroundTruth(labels, grid, None, {"t2f": noise}), PRESETS["standard"])
    maker.add("clean", Prediction(labels), 0.1, 0.1)
    film = maker.film(maker.rank())
    assert film["step"] == 2
    assert (voxels(film["scans"][0][1]) == noise.values[::2, ::2, ::2]).all()
    # The largest page: six films, each padded to the limit.
    volumes = [film["reference"], film["scans"][0][1], film["frames"][0]["volumes"]["mask"]]
    film["padding"] = np.zeros(MOST_BYTES - sum(each.size for each in volumes), np.uint8)
    with drawing_figures():
        assert 30e6 < len(viewer_page({"All": [film] * 6}, BRATS, synthetic=False)) < 40e6


def test_a_case_gets_its_film_once_worse_ones_have_left(tmp_path):
    references, masks = tmp_path / "references", tmp_path / "masks"
    for folder in (references, masks):
        folder.mkdir()
    for number in range(8):
        for folder, length in ((references, 10), (masks, 2 + number)):
            labels = np.zeros((12, 6, 6), np.uint8)
            labels[:length, 1:4, 1:4] = 3
            nib.save(nib.Nifti1Image(labels, np.eye(4)), folder / f"case{number}.nii.gz")

    def shown():
        options = {"scheme": "brats2023", "pred_scheme": "brats2023", "workers": 1}
        app.evaluate(masks, labels=references, out=tmp_path / "out", **options)
        return [film["case"][-1] for films in shelved(tmp_path / "out") for film in films]

    assert shown() == list("012")
    assert len(list(tmp_path.glob("out/local/.work/*.film"))) == 6
    for path in tmp_path.glob("*/case[0-4].nii.gz"):
        path.unlink()
    (masks / "case7.nii.gz").unlink()
    (tmp_path / "out/local/cases.csv").unlink()
    assert shown() == list("756")
    assert len(list(tmp_path.glob("out/local/.work/*.case"))) == 3


def test_the_worst_of_many_conditions_is_kept():
    labels = np.ones((3, 3, 3), np.uint8)
    maker = FilmMaker("a", GroundTruth(Crop(labels), volume(labels).grid), PRESETS["standard"])
    for number in range(50):
        maker.add(str(number), Prediction(Crop(labels)), 0.9 * (number != 45))
    assert maker.rank().condition == maker.rank_by_stability().condition == "45"
    assert len(maker.film(maker.rank())["frames"]) == 40
