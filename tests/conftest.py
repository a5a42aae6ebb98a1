import pytest


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, if there is no sm_90 card")


def pytest_sessionstart(session):
    if session.config.getoption("--require-gpu") and (reason := _why_no_card()):
        pytest.exit(reason, returncode=1)


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXLIFT_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_card()):
        pytest.skip(reason)


def _why_no_card():
    import torch

    if not torch.cuda.is_available():
        return "needs an sm_90 card, and torch sees no GPU"
    if torch.cuda.get_device_capability(0) != (9, 0):
        return f"needs an sm_90 card, and device 0 is {torch.cuda.get_device_name(0)}"
    return None
