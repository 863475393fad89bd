import gc
import os
import sys

import native
import pytest
import torch

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

_NO_GPU = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="only the gpu tests; without a GPU, on a simulated one"
    )
    parser.addoption("--slow", action="store_true", help="the slow tests too")


def pytest_configure(config):
    config.stash[_NO_GPU] = "needs a CUDA device: `pytest --gpu` simulates one"
    runs_tests = hasattr(config, "workerinput") or not config.getoption("numprocesses", None)
    if config.getoption("gpu") and runs_tests and not torch.cuda.is_available():
        try:
            import simcuda
        except ImportError as error:
            if error.name != "simcuda":
                raise
            config.stash[_NO_GPU] = f"there is no GPU, and {error}"
        else:
            simcuda.settings.strict = True
            os.environ.update(simcuda.environment())  # for the ranks, and any other child


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        fast_enough = config.getoption("slow") or not item.get_closest_marker("slow")
        return fast_enough and (item.get_closest_marker("gpu") or not config.getoption("gpu"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_collection_finish():
    gc.freeze()  # every collection would otherwise walk all that torch and transformers have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(item.config.stash[_NO_GPU])


@pytest.fixture(autouse=True)
def _one_thread():
    # As on the ranks: sums then run in the same order here and there.
    torch.set_num_threads(1)


@pytest.fixture
def native_bf16(monkeypatch):
    """bf16 products are not emulated in FP32, here or on the ranks, whatever the CPU has."""
    native.force(monkeypatch.setattr)


@pytest.fixture
def simulated():
    """The `simcuda` package, with its counters at zero. A test that asks for it skips on a real GPU."""
    if "simcuda" not in sys.modules:
        pytest.skip("needs the simulated device")
    sys.modules["simcuda"].clear_counts()
    return sys.modules["simcuda"]


@pytest.fixture
def host_kernels(monkeypatch):
    """For sweeps: the simulated device runs the host's kernels in place of Triton's slow interpreter."""
    if "simcuda" in sys.modules:
        monkeypatch.setattr(sys.modules["simcuda"].settings, "host_kernels", True)
        monkeypatch.setenv("SIM_NO_TRITON", "1")
