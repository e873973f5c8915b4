"""Each fails when torch moves a private API that tracing relies on."""

import sys

import pytest
import torch

from leanstep import _torch
from leanstep.tracing.cuda import autocast
from leanstep.tracing.simulation import simulate_script
from tests.contract.tracing.support import H100


def test_a_storage_can_be_made_from_an_address():
    tensor = torch.arange(4, dtype=torch.uint8)
    assert _torch.storage_at(tensor.data_ptr(), tensor.device, 4).tolist() == [0, 1, 2, 3]


def test_a_storage_has_one_lasting_python_object_and_counts_its_users():
    tensor = torch.ones(4)
    tensor.untyped_storage().mark = True
    key = _torch.storage_id(tensor)
    assert tensor.untyped_storage().mark and _torch.storage_users(key) == 2
    view = tensor[1:]
    assert _torch.storage_id(view) == key and _torch.storage_users(key) == 3
    assert _torch.base_of(view) is tensor


def test_backward_tells_which_node_runs():
    seen, number = [], _torch.next_node_number()
    result = torch.ones(1, requires_grad=True).exp()

    def hook(*_):
        callers = {sys._getframe(depth).f_code for depth in range(4)}
        seen.append((_torch.backward_id() != -1, _torch.node_number(_torch.running_node())))
        assert _torch.RUN_BACKWARD in callers

    result.grad_fn.register_prehook(hook)
    result.backward()
    assert seen == [(True, number)] and _torch.backward_id() == -1


def test_a_module_call_is_found_on_the_stack():
    class Probe(torch.nn.Module):
        def forward(self):
            return next(f for f in map(sys._getframe, range(5)) if f.f_code is _torch.MODULE_CALL)

    probe = Probe()
    assert probe().f_locals["self"] is probe


def test_kernels_are_replaced_and_put_back():
    with _torch.kernels_replaced("AutogradCPU", {"dropout": lambda x, p, train: x + 1}):
        assert torch.dropout(torch.zeros(1), 0.5, False).item() == 1
    assert torch.dropout(torch.zeros(1), 0.5, False).item() == 0


def test_the_patched_functions_are_still_the_ones_called():
    weight, calls = torch.nn.Parameter(torch.ones(1)), []
    with _torch.patched(*_torch.BACKWARD_ENTRY, lambda *args, **kwargs: calls.append("backward")):
        weight.exp().backward()
    weight.grad = torch.ones(1)
    with _torch.patched(*_torch.FOREACH_DEVICES, lambda: calls.append("foreach") or []):
        torch.optim.SGD([weight]).step()
    with _torch.patched(*_torch.TRUNCATED_NORMAL, lambda *args, **kwargs: calls.append("draw")):
        torch.nn.init.trunc_normal_(weight)
    assert calls == ["backward", "foreach", "draw"]


def test_a_grad_scaler_takes_its_scale_to_the_gradients_through_one_method():
    weight, scaler, devices = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu"), []
    scaler.scale(weight.sum()).backward()
    real = getattr(*_torch.SCALE_COPY_ENTRY)
    with _torch.patched(*_torch.SCALE_COPY_ENTRY, lambda *args: devices.append(args[1]) or real(*args)):
        scaler.unscale_(torch.optim.SGD([weight]))
    assert set(devices) == {weight.device} and weight.grad == 1


def test_writes_can_be_uncounted():
    tensor = torch.ones(1)
    with _torch.versions_kept([tensor]):
        tensor.add_(1)
    assert tensor._version == 0


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_is_taken_apart_and_rebuilt(layout):
    parts = _torch.dense_parts(torch.eye(3).to_sparse(layout=layout))
    assert torch.equal(_torch.sparse_from_parts(layout, (3, 3), parts).to_dense(), torch.eye(3))


def test_the_convolution_backend_can_be_asked():
    source, weight = torch.ones(2, 8, 8, 8), torch.ones(8, 8, 3, 3)
    geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    assert _torch.convolves_with_onednn(source, weight, *geometry) == torch.backends.mkldnn.is_available()
    assert not _torch.convolves_with_onednn(source.double(), weight.double(), *geometry)


def test_collectives_do_nothing_in_a_simulation():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with simulate_script(H100) as simulation:
            torch.distributed.all_reduce(tensor := torch.empty(2**32))
            torch.distributed.all_gather([torch.empty_like(tensor)], tensor)
    finally:
        torch.distributed.destroy_process_group()
    assert "other processes" in simulation.trace().assumptions[0]


def test_every_operator_that_cuda_autocasts_has_a_rule():
    lists = (autocast.SHARED, autocast.LOWERED, autocast.FULL_INPUTS, autocast.FULL_RESULT, autocast.WIDEST)
    unknown = _torch.registered_at("AutocastCUDA") - autocast.REFUSED.union(*lists)
    assert {name for name in unknown if "name" not in name.lower()} <= {"_cudnn_rnn"}
    assert _torch.registered_at("AutocastCPU") >= autocast.SHARED
