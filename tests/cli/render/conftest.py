import itertools

import pytest


@pytest.fixture(scope="session", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    """A start is costly, so all tests share one of each browser."""
    from support.browsers import started

    with started(request.param, tmp_path_factory.mktemp(request.param)) as running:
        yield running


@pytest.fixture
def browse(browser, tmp_path):
    """`browse(page, steps)` opens the page, runs the JavaScript, and gives what that put in `seen`.

    The page stays open in `browser`. `size` is that of the window.
    """
    paths = (tmp_path / f"report{number}.html" for number in itertools.count())

    def opened(page, steps="", **window):
        path = next(paths)
        path.write_text(page, encoding="utf-8")
        browser.open(path.as_uri(), **window)
        return browser.run(steps)

    return opened


@pytest.fixture(scope="session")
def open_model(tmp_path_factory):
    """An inference model that leaves the batch and the length of its feed open."""
    import paddle

    from support.served import save

    return save(tmp_path_factory.mktemp("open") / "a", lambda x: paddle.nn.Linear(8, 16)(x).tanh(), {"x": [-1, -1, 8]})
