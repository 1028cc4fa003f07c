from pathlib import Path

import pytest

from support.golden import assert_golden

CASES = sorted(Path(__file__).with_name("golden").glob("*.diff"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_the_diff_reads_as_recorded(model, case):
    assert_golden(case, model)
