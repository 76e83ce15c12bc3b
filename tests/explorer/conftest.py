import os

import pytest

from tests.explorer.browser import CHROMIUM, Lab, Server, chromium


# Playwright keeps an event loop running, which must be gone before other modules' tests start.
@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("browser tests need `chromium` on the path")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture(scope="module")
def shared_lab(browser, server):
    return Lab(browser, server)


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    assert shared_lab.outside == []


@pytest.fixture
def hold(lab):
    """A file in the kernel's folder, for which a cell can wait."""
    path = lab.path.with_name("hold")
    path.touch()
    yield path
    path.unlink(missing_ok=True)
