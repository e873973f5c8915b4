"""Every private torch API that leanstep relies on. tests/unit/test_torch_internals.py guards each."""

# ruff: noqa: F403
from leanstep._torch.runtime import *
from leanstep._torch.tracing import *
