"""Which tensors hold real values during a simulation, and how the user's own stay unwritten."""

from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep.core.trees import flat_tensors
from leanstep.tracing.fakes import CPU, fake_storage, forget_values, is_fake_storage, view_on
from leanstep.units import KIB, MIB

# Indices, labels and masks steer a step. Floats seldom do, and are not worth much real memory.
INTEGER_LIMIT = 4 * MIB
FLOAT_LIMIT = 256 * KIB
_OWNER = "_leanstep_owner"


def is_small(size: int, dtype: torch.dtype, float_limit: int = FLOAT_LIMIT) -> bool:
    return size <= (float_limit if dtype.is_floating_point or dtype.is_complex else INTEGER_LIMIT)


def proxy_storage(
    storage: torch.UntypedStorage, dtype: torch.dtype, keep_values: bool
) -> torch.UntypedStorage:
    """A proxy on the CPU for a storage: a copy if it is small, otherwise a fake one."""
    size = storage.nbytes()
    if not keep_values or is_fake_storage(storage) or not is_small(size, dtype):
        return fake_storage(size)
    proxy = torch.UntypedStorage(size, device=CPU)
    proxy.copy_(storage)
    return proxy


class Values:
    """Knows which tensors hold values. The user's storages are read in place, and written in a copy."""

    def __init__(self, *, protect: bool) -> None:
        self._protect = protect
        self._token = object()
        self._shadows: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def own(self, result: Any) -> Any:
        for tensor in flat_tensors(result):
            for part in _torch.dense_parts(tensor):
                self.own_storage(part.untyped_storage())
        return result

    def own_storage(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        setattr(storage, _OWNER, self._token)
        return storage

    def is_foreign(self, storage: torch.UntypedStorage) -> bool:
        return self._protect and storage.__dict__.get(_OWNER) is not self._token

    def is_users(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return self.is_foreign(storage) and not is_fake_storage(storage)

    def known(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided:
            return all(self.known(part) for part in _torch.dense_parts(tensor))
        storage = tensor.untyped_storage()
        if self._shadows:
            storage = self._shadows.get(storage, storage)
        return not is_fake_storage(storage) or not tensor.numel()

    def all_known(self, tensors: list[Tensor]) -> bool:
        return all(map(self.known, tensors))

    def readable(self, tensor: Tensor) -> Tensor:
        if self._shadows and tensor.layout is torch.strided:
            shadow = self._shadows.get(tensor.untyped_storage())
            if shadow is not None:
                return view_on(shadow, tensor)
        return tensor if tensor.is_cpu else tensor.cpu()

    def prepare_to_write(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if self.is_foreign(storage) and storage not in self._shadows:
            self._shadows[storage] = proxy_storage(storage, tensor.dtype, keep_values=True)

    def forget(self, tensor: Tensor) -> None:
        """Mark a tensor's values unknown, since it has been written from a fake tensor."""
        storage = tensor.untyped_storage()
        if is_fake_storage(storage):
            return
        if self.is_foreign(storage):
            self._shadows[storage] = fake_storage(storage.nbytes())
        else:
            forget_values(storage)
