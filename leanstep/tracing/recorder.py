"""Records a trace from real tensors, on the CPU or on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import _torch
from leanstep.core import tracer
from leanstep.core.trees import flat_tensors
from leanstep.tracing import higher_order
from leanstep.tracing.attribution import Attribution
from leanstep.tracing.calls import Call, has_own_dispatch, signature_of
from leanstep.tracing.target import target_on
from leanstep.tracing.tracker import AllocationTracker


class Recorder(AllocationTracker):
    """Tracks real tensors. Kernels' scratch memory, which only the allocator sees, follows the rules."""

    def __init__(self, device: torch.device, *, attribute: bool) -> None:
        super().__init__(target_on(device), Attribution(within_caller=False) if attribute else None)
        self._device = torch.empty(0, device=device).device  # with its index

    def _is_host_memory(self, tensor: Tensor) -> bool:
        return tensor.device != self._device if self._target.is_gpu else not tensor.is_cpu

    def _ran_on_host(self, call: Call, hosts: list[bool], result: Any) -> bool:
        return all(hosts) and all(map(self._is_host_memory, flat_tensors(result)))


class _RecordingMode(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _torch.schema(operator) is None:
            higher_order.check_call(operator, args)
            return operator(*args, **kwargs)
        if self._recorder.is_paused:
            return operator(*args, **kwargs)
        if types and has_own_dispatch(types):
            return NotImplemented
        signature = signature_of(operator)
        with _torch.no_function_modes():
            if signature.is_view:
                if signature.name != "lift_fresh":
                    self._recorder.meet(flat_tensors(args))
                result = operator(*args, **kwargs)
                self._recorder.viewed(signature, result)
                return result
            call = Call(signature, args, kwargs)
            inputs = self._recorder.meet(call.tensors)
            result = call.run()
            self._recorder.ran(call, inputs, result)
            return result


@contextmanager
def record(
    device: torch.device | str,
    *,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    batch: Any = None,
    attribute: bool = True,
) -> Iterator[Recorder]:
    """Record the code inside. Tensors on any other device count as host memory."""
    recorder = Recorder(torch.device(device), attribute=attribute)
    recorder.adopt(model, optimizer, batch)
    del model, optimizer, batch  # watching must keep nothing alive
    try:
        # torch would never again compile a function that it had met under the mode.
        with torch.compiler.set_stance("force_eager"), tracer.observed_by(recorder), _RecordingMode(recorder):
            yield recorder
    except Exception as error:
        higher_order.check_failure(error)
        raise
    finally:
        recorder.close()
