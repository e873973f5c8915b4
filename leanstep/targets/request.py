"""What the user asked for. Plain data, so it crosses to a child process and needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Kind = Literal["workload", "script", "model", "hub"]


@dataclass(frozen=True)
class TargetSpec:
    kind: Kind
    name: str  # a path, an importable module or a Hub name
    expression: str = ""  # what builds a bare model

    @property
    def path(self) -> Path:
        return Path(self.name)


@dataclass(frozen=True)
class InputSpec:
    shape: tuple[int, ...]
    dtype: str | None = None


@dataclass(frozen=True)
class Request:
    target: TargetSpec
    budget: str = "auto"
    gpu: str | None = None
    device: str | None = None
    gpus: int = 1
    mixed_precision: str = "auto"
    host_memory: str | None = None
    batch_size: int | None = None
    script_args: tuple[str, ...] = ()
    timeout: float = 120.0
    inputs: tuple[InputSpec, ...] = ()
    input_type: str | None = None
    loss: str | None = None
    optimizer: str | None = None
    max_grad_norm: float | None = None
    quantize: str | None = None
    seq_len: int | None = None
    lora: int | None = None
    weights_type: str | None = None
    trust_remote_code: bool = False
