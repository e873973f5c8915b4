"""Each fails when torch moves a private API that training relies on."""

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import BaseTorchFunctionMode

from leanstep import _torch


def optimizer_with_gradient():
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    return weight, torch.optim.SGD([weight], lr=0.5)


def test_versions_count_writes_through_views():
    tensor = torch.ones(2)
    tensor[:1].add_(1)
    with torch.inference_mode():
        frozen = torch.ones(1)
    assert (_torch.version(tensor), _torch.version(frozen)) == (1, 0)


def test_multi_tensor_kernels_copy_scale_and_find_overflow():
    dense, wide, sparse = torch.zeros(2), torch.ones(2, dtype=torch.float64), torch.ones(2).to_sparse()
    assert [len(group) for group in _torch.by_kind([dense, wide, sparse, dense])] == [2, 1, 1]
    _torch.copy_all([dense], [torch.ones(2)])
    _torch.scale_all([dense, wide, sparse], 4.0)
    assert not any(_torch.unscale_all([dense, sparse], 0.5))
    assert [t.to_dense().tolist() for t in (dense, wide, sparse)] == [[2, 2], [4, 4], [2, 2]]
    assert any(_torch.unscale_all([torch.tensor([torch.inf])], 0.5))


def test_a_subclass_with_its_own_dispatch_is_not_plain():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            return NotImplemented

    assert _torch.is_plain(nn.Parameter(torch.ones(1)))
    assert not _torch.is_plain(torch.Tensor._make_wrapper_subclass(Wrapper, (1,)))


def test_the_scalar_end_of_a_graph_is_named():
    loss = torch.ones(3, requires_grad=True).exp().sum() / 2
    assert _torch.scalar_tail(loss) == ("DivBackward0", "SumBackward0")


def test_gradient_hooks_and_the_running_backward_pass_are_seen():
    tensor, seen = torch.ones(1, requires_grad=True), []
    assert not _torch.has_gradient_hooks(tensor)
    tensor.register_hook(lambda gradient: seen.append(_torch.in_backward()))
    tensor.exp().backward()
    assert _torch.has_gradient_hooks(tensor) and seen == [True] and not _torch.in_backward()


def test_saved_tensor_hooks_are_read_and_transforms_refuse_them():
    hooks = (lambda tensor: tensor, lambda packed: packed)
    assert _torch.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert _torch.saved_tensor_hooks() == hooks
        with pytest.raises(RuntimeError) as refusal:
            torch.func.grad(torch.sin)(torch.ones(()))
    assert _torch.refuses_saved_tensor_hooks(refusal.value)


def test_a_transform_is_seen_and_its_wrappers_come_off():
    whole, seen = torch.ones(3, 2), []
    torch.vmap(lambda row: seen.extend([_torch.in_transform(), _torch.untransformed(row)]) or row)(whole)
    assert seen[0] and seen[1] is whole and not _torch.in_transform()


def test_schemas_name_arguments_and_what_is_written():
    add, a, b = _torch.aten.add_.Tensor, torch.ones(1), torch.zeros(1)
    assert (_torch.op_name(add), _torch.argument_names(add)) == ("add_", ("self", "other", "alpha"))
    assert _torch.named_arguments(add, (a, b), {}) == {"self": a, "other": b, "alpha": 1}
    assert _torch.written_arguments(add, (a, b), {}) == [a]
    norm = _torch.find_operator("native_batch_norm")
    assert _torch.written_arguments(norm, (a, None, None, "mean", "var", True, 0.1, 0), {}) == ["mean", "var"]
    assert _torch.schema(torch.ops.higher_order.cond) is None


def test_a_composite_operator_runs_as_its_parts():
    linear = _torch.find_operator("linear")
    assert _torch.is_composite(linear) and not _torch.is_composite(_torch.aten.mm.default)
    assert _torch.run_composite(linear, torch.ones(1, 2), torch.ones(1, 2)).item() == 2


def test_modes_can_be_left_for_a_while():
    seen = []

    class Functions(BaseTorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append("function")
            return function(*args, **(kwargs or {}))

    class Operators(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append("operator")
            return operator(*args, **(kwargs or {}))

    tensor = torch.ones(1)
    with Functions() as mode, Operators():
        with _torch.unobserved():
            tensor.exp()
        assert not seen and _torch.function_mode_is_active(mode)
        with _torch.function_mode_lifted(lambda innermost: innermost is mode):
            tensor.exp()
        tensor.exp()
    assert seen == ["operator", "function", "operator"]


def test_autocast_and_subclasses_can_be_bypassed():
    class Marked(torch.Tensor):
        pass

    matrix = torch.ones(2, 2)
    for bypass in (_torch.no_autocast, _torch.below_autocast):
        with torch.autocast("cpu"), bypass():
            assert (matrix @ matrix).dtype is torch.float32
    with _torch.plain_tensor_functions():
        assert type(matrix.as_subclass(Marked) + 1) is torch.Tensor


def test_a_default_device_is_seen():
    with _torch.DeviceContext("meta"):  # what torch.set_default_device enters
        assert _torch.has_default_device()
    assert not _torch.has_default_device()


def test_a_module_computes_with_its_live_tables():
    layer = nn.BatchNorm1d(2)
    _torch.own_parameters(layer)["weight"] = weight = torch.ones(2)
    assert layer.weight is weight and _torch.own_buffers(layer)["running_mean"] is layer.running_mean
    twice = nn.Sequential(layer, layer)
    assert list(_torch.named_children(twice)) == ["0", "1"] and len(_torch.own_children(twice)) == 2
    assert _torch.is_criterion(nn.MSELoss()) and not _torch.is_criterion(layer)


def test_the_users_forward_hooks_are_told_from_torchs():
    layer = nn.utils.spectral_norm(nn.Linear(2, 2))
    assert all(map(_torch.is_repeatable, _torch.forward_hooks(layer)))
    layer.register_forward_hook(lambda *args: None)
    assert (len(_torch.forward_hooks(layer)), _torch.count_forward_hooks([layer])) == (2, 1)


def test_a_compiled_module_is_recognised():
    layer = nn.Linear(2, 2)
    assert not _torch.compiled_by_user(layer)
    assert _torch.compiled_by_user(torch.compile(layer, backend="eager"))
    layer.compile(backend="eager")
    assert _torch.compiled_by_user(layer)


def test_step_hooks_run_apart_from_the_step_in_torchs_order():
    (weight, optimizer), calls = optimizer_with_gradient(), []
    assert _torch.takes_step_hooks(optimizer) and not _torch.has_step_hooks(optimizer)
    optimizer.register_step_pre_hook(lambda *args: calls.append("own before"))
    optimizer.register_step_post_hook(lambda *args: calls.append("own after"))
    with (
        register_optimizer_step_pre_hook(lambda *args: calls.append("global before")),
        register_optimizer_step_post_hook(lambda *args: calls.append("global after")),
    ):
        optimizer.step()
        _torch.run_step_pre_hooks(optimizer)
        _torch.bare_step(optimizer)(optimizer)
        _torch.run_step_post_hooks(optimizer)
    assert len(calls) == 8 and calls[:4] == calls[4:] and weight.item() == 0
    _torch.without_hooks(optimizer).step()
    with _torch.step_hooks_suspended([optimizer]):
        optimizer.step()
    assert len(calls) == 8 and weight.item() == -1 and _torch.has_step_hooks(optimizer)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_is_no_patch_and_is_told_of_a_step():
    _, optimizer = optimizer_with_gradient()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not _torch.step_is_patched(optimizer)
    _torch.run_step_post_hooks(optimizer)
    scheduler.step()
    optimizer.step = lambda: None
    assert _torch.step_is_patched(optimizer)


def test_allocations_on_the_cpu_are_listed():
    assert not _torch.profiler_is_running()
    with _torch.cpu_allocations() as changes:
        assert _torch.profiler_is_running()
        torch.empty(1000)
    assert changes == [4000, -4000]


def test_fsdp_starts_without_a_forward_pass_and_forgets_a_module():
    from torch.distributed._composable_state import _get_module_state
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from leanstep._torch.fsdp import forget_fsdp, start_fsdp

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        layer = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
        start_fsdp(layer)
        assert _get_module_state(layer)._is_root
        forget_fsdp(layer)
        assert _get_module_state(layer) is None
    finally:
        torch.distributed.destroy_process_group()


def test_a_tensor_without_storage_has_its_layout_and_can_record_a_graph_from_below_autograd():
    weight = torch.ones(2, 3, requires_grad=True)

    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            with _torch.above_autograd():
                graphs.append((_torch.overload_name(op), (weight * 2).grad_fn))
            return torch.zeros(2, 3)

    graphs, hollow = [], _torch.tensor_without_storage(Hollow, (2, 3), (1, 2), torch.half, weight.device)
    hollow.add(weight.detach())
    assert (hollow.shape, hollow.stride(), hollow.dtype) == ((2, 3), (1, 2), torch.half)
    assert graphs[0][0] == "Tensor" and graphs[0][1] is not None


def test_a_custom_function_is_told_from_no_grad_and_forward_mode_is_seen():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return torch.tensor(_torch.in_custom_function())

    with torch.no_grad():
        assert Probe.apply() and not _torch.in_custom_function() and not _torch.in_forward_mode()
    with torch.autograd.forward_ad.dual_level():
        assert _torch.in_forward_mode()


def test_a_function_mode_can_be_entered_beneath_another():
    seen = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **kwargs or {})

    tensor, first, second = torch.ones(1), Noting(), Noting()
    with first:
        with _torch.function_mode_beneath(second, lambda mode: mode is first):
            tensor.exp()
        tensor.exp()
    assert seen == [first, second, first]


def test_a_custom_functions_node_is_found_and_can_be_run():
    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: 2 * gradient)

    loss = Doubles.apply(torch.ones(3, requires_grad=True)).sum()
    ((node, kind),) = _torch.custom_nodes(loss)
    assert kind is Doubles
    assert node.apply(*_torch.gradients_for(node, loss.device)).tolist() == [2, 2, 2]


def test_active_modes_are_listed_and_new_hooks_are_counted():
    before = _torch.hooks_registered()
    nn.Tanh().register_forward_hook(print)
    with BaseTorchFunctionMode() as function_mode, _torch.TorchDispatchMode() as dispatch_mode:
        modes = _torch.function_modes(), _torch.dispatch_modes()
    assert modes == ([function_mode], [dispatch_mode])
    assert _torch.hooks_registered() == before + 1


def test_a_loops_scopes_can_be_stepped_out_of_and_modes_set_aside():
    with torch.autocast("cpu"), torch.no_grad(), torch.autograd.graph.save_on_cpu():
        with _torch.outside_scopes():
            assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
            assert not _torch.saved_tensor_hooks() and torch.autocast_increment_nesting() == 1
            torch.autocast_decrement_nesting()
        assert torch.is_autocast_enabled("cpu") and _torch.saved_tensor_hooks()
    outer = BaseTorchFunctionMode()
    with BaseTorchFunctionMode() as inner:
        _torch.add_outermost_mode(outer)
        assert _torch.function_modes() == [outer, inner]
    _torch.remove_mode(outer)
    assert not _torch.function_modes()


def test_a_backward_pass_tells_its_leaves_and_whether_it_keeps_its_graph():
    weight, kept = torch.ones(2, requires_grad=True), []
    loss = weight.square().sum()
    loss.grad_fn.register_prehook(lambda _: kept.append(_torch.backward_keeps_graph()))
    assert [id(leaf) for leaf in _torch.graph_leaves([loss])] == [id(weight)]
    loss.backward(retain_graph=True)
    loss.backward()
    assert kept == [True, False]


def test_clipping_asks_for_the_total_norm_and_a_move_is_parsed():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    with _torch.patched(*_torch.TOTAL_NORM_ENTRIES[0], lambda *_: torch.tensor(7.0)):
        assert nn.utils.clip_grad_norm_(weight, 1.0) == 7
    assert _torch.parse_to("cuda:1", torch.half) == (torch.device("cuda:1"), torch.half)
