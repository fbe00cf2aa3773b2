import pytest

from segrely.prep.convert.suv import scale_of
from tests.app.conversion.clinic import pet_tags
from tests.app.conversion.rtstructs import item

ZIRCONIUM = {"RadionuclideHalfLife": 2 * 86400}


@pytest.mark.parametrize(
    ("changes", "bq_per_ml"),
    [
        ({}, 1250),
        ({"DecayCorrection": "ADMIN"}, 2500),
        ({"Units": "GML"}, 1),
        ({"SeriesTime": "0100", "RadiopharmaceuticalStartTime": "231000"}, 1250),
        ({"RadiopharmaceuticalStartDateTime": "20200101091000"}, 1250),
        ({"RadiopharmaceuticalStartDateTime": "19310130110000", **ZIRCONIUM}, 625),
    ],
)
def test_suv_is_activity_over_the_dose_that_is_left_for_each_gram(changes, bq_per_ml):
    assert 1 / scale_of([item(**pet_tags(**changes))]).to_suv == pytest.approx(bq_per_ml)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"PatientWeight": 80000}, "weight"),
        ({"RadionuclideTotalDose": 200}, "dose"),
        ({"DecayCorrection": "NONE"}, "decay"),
        ({"Units": "CNTS"}, "no activity"),
        ({"Units": "GML", "SUVType": "LBM"}, "no activity"),
        ({"SeriesTime": "150000"}, "later than its acquisition"),
        ({"RadiopharmaceuticalStartTime": "113000"}, "no time of injection"),
        ({"RadiopharmaceuticalStartTime": ""}, "no time of injection"),
        (ZIRCONIUM, "no time of injection"),
    ],
)
def test_doubtful_tags_give_no_suv(changes, said):
    scale = scale_of([item(**pet_tags(**changes))])
    assert (scale.to_suv, said in scale.obstacle) == (None, True)


def test_the_makers_own_tags_are_read():
    philips = item(**pet_tags(Units="CNTS", Manufacturer="Philips Medical Systems"))
    philips.add_new(0x70531000, "UN", b"0.00025 ")
    again = item(**pet_tags(SeriesTime="150000", Manufacturer="GE MEDICAL SYSTEMS"))
    again.add_new(0x0009100D, "DT", "19310203110000.00")
    assert [1 / scale_of([each]).to_suv for each in (philips, again)] == pytest.approx([4000, 1250])
