import functools
import os
import zlib  # noqa: F401  Paddle 2.6.2 carries a zlib of its own, which crashes np.load if it is loaded first.

import pytest

# The tensors are tiny, so more threads only compete with the other test workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOG_minloglevel", "2")
# An unexpected exception must fail a test, and not pass for a refusal.
os.environ["MESHPASS_TRACEBACK"] = "1"


def pytest_itemcollected(item):
    if item.path.parent.name == "paddle3":
        item.add_marker("paddle3")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(name)` or `model(builder)` is the folder of that serial program. Tests share it: do not write there."""
    from support import models

    @functools.cache
    def exported(builder_or_name):
        return models.export(builder_or_name, tmp_path_factory.mktemp("model"))

    return exported
