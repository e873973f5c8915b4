"""Every private torch API that leanstep relies on. The tests in tests/unit/torch_internals guard each."""

# ruff: noqa: F403
from leanstep._torch.allocators import *
from leanstep._torch.autograd import *
from leanstep._torch.deferring import *
from leanstep._torch.dispatch import *
from leanstep._torch.graphs import *
from leanstep._torch.hooks import *
from leanstep._torch.modules import *
from leanstep._torch.optimizers import *
from leanstep._torch.tensors import *
from leanstep._torch.threads import *
