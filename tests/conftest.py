import gc
import os

import pytest
import torch

os.environ["LEANSTEP_STRICT"] = "1"  # leanstep's own bugs raise, and are not worked round
os.environ["LEANSTEP_CACHE"] = "0"  # no test may depend on the ones before it
# Test workers already fill the cores.
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Looking for a GPU then leaves the driver alone, so that the command's children can be forked.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords and item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A collection would otherwise walk every library that any test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
