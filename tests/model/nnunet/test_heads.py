from pathlib import Path

import pytest

from segrely.core.errors import InputError
from segrely.model.nnunet.heads import read_heads


def test_two_names_for_enhancing_tumour_need_a_declared_scheme():
    labels = {"background": 0, "necrosis": 1, "edema": 2, "enhancing": 3, "without enhancement": 4}
    with pytest.raises(InputError, match="--pred-scheme"):
        read_heads({"labels": labels}, None, Path("dataset.json"))
