import numpy as np
import pytest


class Host:
    """Arrays stay NumPy's, so kernels run on the emulator."""

    def put(self, array):
        return array

    def get(self, array):
        return array


class Card:
    def put(self, array):
        import torch

        same_size = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
        return same_size.view(getattr(torch, array.dtype.name)).cuda()

    def get(self, tensor):
        return tensor.double().cpu().numpy()


@pytest.fixture(params=[Host(), pytest.param(Card(), marks=pytest.mark.gpu)], ids=["emulator", "card"])
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
