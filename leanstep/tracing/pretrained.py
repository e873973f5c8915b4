"""Builds transformers' pretrained models from their configuration alone."""

import importlib.machinery
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from leanstep import _torch
from leanstep.core.errors import TraceError
from leanstep.tracing.calls import names

_MODULE = "transformers.modeling_utils"
_HUB_OPTIONS = names("cache_dir force_download local_files_only proxies revision subfolder token")
_MODEL_OPTIONS = names("attn_implementation experts_implementation")
_LOADING_OPTIONS = names(
    "adapter_kwargs device_map ignore_mismatched_sizes low_cpu_mem_usage max_memory offload_folder",
    "output_loading_info state_dict trust_remote_code use_safetensors variant weights_only key_mapping",
    "generation_config name_or_path use_kernels",
)


def _from_configuration(cls: Any, name: Any, *args: Any, config: Any = None, **options: Any) -> Any:
    quantization = options.pop("quantization_config", None)
    hub = {key: options.pop(key) for key in _HUB_OPTIONS & options.keys()}
    settings = {key: options.pop(key) for key in _MODEL_OPTIONS & options.keys()}
    dtype, older_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    wants_info = options.get("output_loading_info")
    options = {k: v for k, v in options.items() if k not in _LOADING_OPTIONS and not k.startswith("_")}
    if not hasattr(config, "to_dict"):
        config, options = cls.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **options
        )
    if quantization or getattr(config, "quantization_config", None):
        raise TraceError("A quantized model cannot be built without its weights. Plan on the device itself.")
    dtype = dtype or older_dtype or "auto"
    if dtype == "auto":
        dtype = getattr(config, "dtype", None) or torch.get_default_dtype()
    config.name_or_path = str(name)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    options = {key: value for key, value in options.items() if key not in _LOADING_OPTIONS}
    model = cls._from_config(config, dtype=dtype, **settings, **options).eval()
    return (model, {"missing_keys": [], "unexpected_keys": []}) if wants_info else model


class _AfterImport:
    """Patches a module once the user's code imports it. Importing transformers first takes seconds."""

    def __init__(self, name: str, action: Any) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


@contextmanager
def weights_not_loaded() -> Iterator[None]:
    with ExitStack() as stack:

        def patch(module: Any) -> None:
            stack.enter_context(
                _torch.patched(module.PreTrainedModel, "from_pretrained", classmethod(_from_configuration))
            )

        if _MODULE in sys.modules:
            patch(sys.modules[_MODULE])
        else:
            finder = _AfterImport(_MODULE, patch)
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield
