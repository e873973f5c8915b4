"""Write and read a safetensors file a few megabytes at a time.

The safetensors library reads these files. Its own writer would gather every tensor on the host first,
and its reader cannot fill a tensor that already exists.
"""

import json
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch

from leanstep.units import MIB

CHUNK_BYTES = 8 * MIB
DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def can_hold(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and value.dtype in DTYPE_CODES


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Small views that cover the tensor in row-major order, whatever its strides."""
    if tensor.nbytes <= CHUNK_BYTES:
        yield tensor
    elif rows := CHUNK_BYTES // tensor[0].nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _chunks(row)


def _bytes_of(host_tensor: torch.Tensor) -> memoryview:
    return host_tensor.view(-1).view(torch.uint8).numpy().data


def write_weights(file: IO[bytes], tensors: Mapping[str, torch.Tensor]) -> None:
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    staging = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")
    for name in names:
        for chunk in _chunks(tensors[name]):
            file.write(_bytes_of(_staged(staging, chunk).copy_(chunk)))


def _staged(staging: torch.Tensor, chunk: torch.Tensor) -> torch.Tensor:
    return staging[: chunk.nbytes].view(chunk.dtype).view(chunk.shape)


class WeightsReader:
    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        self._entries = json.loads(file.read(length))
        self._entries.pop("__metadata__", None)
        self._file, self._start = file, 8 + length
        self._staging = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")

    def outlines(self) -> dict[str, torch.Tensor]:
        """Each tensor's shape and type, as a meta tensor."""
        dtypes = {code: dtype for dtype, code in DTYPE_CODES.items()}
        return {
            name: torch.empty(entry["shape"], dtype=dtypes[entry["dtype"]], device="meta")
            for name, entry in self._entries.items()
        }

    def read_into(self, name: str, target: torch.Tensor) -> torch.Tensor:
        self._file.seek(self._start + self._entries[name]["data_offsets"][0])
        for chunk in _chunks(target):
            staged = _staged(self._staging, chunk)
            if self._file.readinto(_bytes_of(staged)) != chunk.nbytes:  # type: ignore[attr-defined]
                raise OSError(f"the data of {name} ends early")
            chunk.copy_(staged)
        return target
