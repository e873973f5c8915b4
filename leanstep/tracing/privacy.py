"""While a step is tried out, the user's tensors hold other values. Nothing else may see those."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import nn
from torch.optim import Optimizer

from leanstep import _torch

_lock = threading.RLock()
_SAVING = [(nn.Module, "state_dict"), (nn.Module, "__getstate__"), (Optimizer, "state_dict")]


@contextmanager
def in_private() -> Iterator[None]:
    """Signal handlers, other threads' traces, and threads that save or copy a model wait for the end."""
    with _signals_deferred(), _lock, ExitStack() as stack:
        for owner, name in _SAVING:
            stack.enter_context(_torch.patched(owner, name, _waiting(getattr(owner, name))))
        yield


def _waiting(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            return method(*args, **kwargs)

    return call


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Python's own Ctrl-C is let through: it only raises, and everything is put back on the way out."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.valid_signals() if is_main else ())}
    own = {n: h for n, h in handlers.items() if callable(h) and h is not signal.default_int_handler}
    arrived: dict[int, Any] = {}
    hold = arrived.__setitem__
    for number in own:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in own.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)
        for held in arrived:
            signal.raise_signal(held)
