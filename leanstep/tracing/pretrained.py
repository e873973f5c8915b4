"""Builds transformers' pretrained models from their configuration alone."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from leanstep import _torch
from leanstep.core.errors import TraceError
from leanstep.core.imports import once_imported
from leanstep.tracing.calls import names

_WAY_OUT = "Plan on the device itself."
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
    quantization = stored_quantization(config) or quantization
    if quantization and not can_quantize(quantization):
        raise TraceError(
            f"Only a model quantized by bitsandbytes or torchao can be built without its weights. {_WAY_OUT}"
        )
    dtype = dtype or older_dtype or "auto"
    if dtype == "auto":
        dtype = getattr(config, "dtype", None) or torch.get_default_dtype()
    config.name_or_path = str(name)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    options = {key: value for key, value in options.items() if key not in _LOADING_OPTIONS}
    model = cls._from_config(config, dtype=dtype, **settings, **options)
    if quantization:
        quantize(model, quantization)
    model.eval()
    return (model, {"missing_keys": [], "unexpected_keys": []}) if wants_info else model


def can_quantize(quantization: Any) -> bool:
    """Whether this method's layers are made of operators that run without data."""
    settings = quantization if isinstance(quantization, dict) else vars(quantization)
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # older configs name none
    return bool(is_bitsandbytes) or settings.get("quant_method") in ("bitsandbytes", "torchao")


def stored_quantization(config: Any) -> Any:
    parts = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def quantize(model: Any, quantization: Any) -> None:
    """Quantize a model in place with transformers' own quantizer, as `from_pretrained` does on loading."""
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=False)
    quantizer.validate_environment(device_map=None)
    originals = dict(model.named_parameters(remove_duplicate=False))
    quantizer.preprocess_model(model, device_map=None)
    converter = quantizer.get_quantize_ops()
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name not in originals:
            raise TraceError(f"Quantizing gives {type(model).__name__} other layers. {_WAY_OUT}")
        made = {name: originals[name]} if parameter.is_meta else {}
        if quantizer.param_needs_quantization(model, name):
            values = {name: [originals[name].detach()]}
            made = converter.convert(values, model=model, full_layer_name=name, missing_keys=set())
        for path, value in made.items():
            owner, _, key = path.rpartition(".")
            weight = value if isinstance(value, torch.nn.Parameter) else torch.nn.Parameter(value)
            setattr(model.get_submodule(owner), key, weight)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)


def weights_not_loaded() -> AbstractContextManager[None]:
    def patch(module: Any, stack: ExitStack) -> None:
        stand_in = classmethod(_from_configuration)
        stack.enter_context(_torch.patched(module.PreTrainedModel, "from_pretrained", stand_in))

    return once_imported("transformers.modeling_utils", patch)
