import os
from unittest.mock import patch

import datasets
import pytest
import transformers
from accelerate.state import AcceleratorState
from trainers import write_models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    pytest.importorskip("trl")
    return write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def _own_environment():
    """A trainer in the test's own process leaves variables, and accelerate's state, behind."""
    verbosity = transformers.logging.get_verbosity()
    with patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    transformers.logging.set_verbosity(verbosity)
    transformers.logging.enable_progress_bar()
    datasets.enable_progress_bars()
