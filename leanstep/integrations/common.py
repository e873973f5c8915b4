"""What the integrations share: their options, and a check of the library's version."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from importlib import import_module
from typing import Any

from leanstep.attachment.plans import Settings
from leanstep.core.errors import UsageError
from leanstep.core.options import Options
from leanstep.planner.budget import is_auto
from leanstep.units import TIB, parse_size

# A trainer's batch is never split: its logs would count each part. So these allow what is not done.
_UNUSED = {"allow_inexact_split", "split_batch"}
_TRAINERS_OWN = {"max_grad_norm", "scheduler", "accelerator", "on_gradients", "loss_fn"}


def settings_of(budget: Any, options: Mapping[str, Any]) -> Settings:
    """Check `LeanTrainer`'s options now, and not when training starts."""
    known = [field.name for field in fields(Settings)]
    for name in sorted(options.keys() - {*known, *_UNUSED}):
        if name in _TRAINERS_OWN:
            raise UsageError(
                f"{name} is the trainer's own business. Set it there, as you would without leanstep."
            )
        raise UsageError(f"There is no option {name!r}. Choose from {', '.join(known)}.")
    settings = Settings(budget, **{name: value for name, value in options.items() if name in known})
    Options(settings.mixed_precision)
    if not is_auto(budget):
        parse_size(budget, whole=TIB)
    return settings


def for_trainer(settings: Settings, device: Any) -> Settings:
    """The device is the trainer's, and so is the precision unless one was asked for."""
    precision = settings.mixed_precision
    return replace(settings, device=device, mixed_precision="no" if precision == "auto" else precision)


def require(name: str, extra: str, least: tuple[int, int], below: int) -> Any:
    """Import a library, if it is there in a version that the integration knows."""
    way_out = f'Run `pip install "leanstep[{extra}]"`'
    try:
        library = import_module(name)
    except ImportError as error:
        raise UsageError(f"This needs {name} ({error}). {way_out}.") from None
    if not least <= tuple(map(int, re.findall(r"\d+", library.__version__)[:2])) < (below, 0):
        raise UsageError(
            f"leanstep works inside {name} from {least[0]}.{least[1]} and before {below}.0, and this is "
            f"{library.__version__}. {way_out}, or train with leanstep.attach."
        )
    return library


def several_devices(how: str) -> UsageError:
    return UsageError(
        f"The trainer uses {how}, and leanstep follows one device only. For several, use LeanTrainer."
    )
