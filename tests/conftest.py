import os

import pytest
import torch

os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _one_thread():
    # As on the ranks: sums then run in the same order here and there.
    torch.set_num_threads(1)
