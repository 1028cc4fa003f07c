"""Files of format 2 stay readable. Never write those in `format2/` again.

Each job is what the passes in its manifest made of `serial`.
"""

from pathlib import Path

import pytest

from support.commands import manifest_of, report
from support.compare import assert_trains_alike

STORED = Path(__file__).parent / "format2"
SERIAL = STORED / "serial"


@pytest.mark.parametrize("name", ["sections", "stages", "slices"])
def test_the_job_checks_verifies_and_trains(name):
    assert manifest_of(STORED / name)["format"] == 2
    assert report("check", STORED / name)["findings"] == []
    assert report("verify", SERIAL, STORED / name)["ok"]
    assert_trains_alike(SERIAL, STORED / name)
