from importlib.util import find_spec

import pytest

import boxlift

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def launches():
    """Triton kernels run on the emulator, under the checker, for the length of the test."""
    import torch

    torch.manual_seed(0)
    with boxlift.triton.on_emulator() as launches:
        yield launches
