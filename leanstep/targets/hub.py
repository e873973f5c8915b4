"""A Hugging Face model, built from its config alone."""

import json
import re
from typing import Any

import torch

from leanstep.core.errors import UsageError
from leanstep.runtime.workload import Workload, default_loss
from leanstep.targets.loaded import Loaded, loop_advice, make_optimizer, optional, parse_dtype
from leanstep.targets.request import Request
from leanstep.tracing.pretrained import can_quantize, quantize, stored_quantization

_BATCH_SIZE, _SEQ_LEN, _LORA_RANK = 8, 512, 8
_AUDIO_SECONDS, _SAMPLE_RATE, _TRANSCRIPT_TOKENS = 10, 16_000, 128
# For a config that names no head with a loss, in order of preference.
_HEADS = ("Seq2SeqLM", "SpeechSeq2Seq", "MaskedLM", "CausalLM", "ImageClassification", "CTC")
_HAS_LOSS = re.compile(
    r"LMHead|For(Causal|Masked)LM|ForConditionalGeneration|ForCTC|ForQuestionAnswering"
    r"|For(Sequence|Token|Image|Audio)Classification"
)
_OWN_FILE = "Describe the model and its batch in a workload file: `leanstep init` writes one."


def load_hub_model(request: Request) -> Loaded:
    transformers = optional("transformers")
    transformers.logging.set_verbosity_error()
    config = _read_config(transformers, request)
    assumptions: list[str] = []
    model = _build(transformers, config, request, assumptions)
    batch = _batch(model, request, assumptions)
    before = []
    configs = {"": model.config, ".get_text_config()": model.config.get_text_config()}
    for path, part in configs.items():
        if getattr(part, "use_cache", False):
            part.use_cache = False
            before.append(f"model.config{path}.use_cache = False")
    if before:
        assumptions.append("The key/value cache is off, since training does not read it.")
    is_quantized = _quantize(transformers, model, request, assumptions)
    if rank := request.lora or _LORA_RANK * is_quantized:
        peft = optional("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        assumptions.append(
            f"Only LoRA adapters are trained, {trained:,} parameters: "
            f'LoraConfig(r={rank}, target_modules="all-linear").'
        )
    optimizer, sentence = make_optimizer(request.optimizer, model)
    workload = Workload(model.train(), optimizer, default_loss, batch)
    return Loaded(workload, loop_advice([], "\n".join(before)), [*assumptions, sentence])


def _quantize(transformers: Any, model: Any, request: Request, assumptions: list[str]) -> bool:
    """Quantize as asked, or else as the config says. Returns whether it was done."""
    settings, words = stored_quantization(model.config), "as the config says"
    if request.quantize:
        optional("bitsandbytes", "--quantize")
        options: dict[str, Any] = {"load_in_8bit": True}
        if request.quantize == "nf4":
            options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            options["bnb_4bit_compute_dtype"] = model.dtype
        settings = transformers.BitsAndBytesConfig(**options)
        words = "with BitsAndBytesConfig({})".format(", ".join(f"{k}={v!r}" for k, v in options.items()))
    if not settings:
        return False
    if not can_quantize(settings):
        assumptions.append(
            "The config's quantization is neither bitsandbytes' nor torchao's, so the weights are counted at "
            "full size. --quantize nf4 or int8 comes nearer."
        )
        return False
    try:
        quantize(model, settings)
    except ImportError as error:
        raise UsageError(f"The config of {request.target.name} quantizes the model. {error}") from None
    assumptions.append(f"The linear layers are quantized and frozen, {words}. The rest keeps its type.")
    return True


def _read_config(transformers: Any, request: Request) -> Any:
    name = request.target.name
    try:
        file = request.target.path / "config.json"
        if file.is_file() and "auto_map" not in (settings := json.loads(file.read_bytes())):
            # transformers itself rejects a byte-order mark.
            if "model_type" not in settings:
                raise ValueError("it has no model_type")
            return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=request.trust_remote_code)
    except KeyError as error:
        raise UsageError(f"This transformers does not know the model type {error}. Upgrade it.") from None
    except Exception as error:  # from the network, the Hub, JSON and each config's own checks
        if "trust_remote_code" in str(error):
            raise _needs_trust(name) from None
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"Cannot read the config of {name}: {cause}\n"
            "Check the name, log in (`hf auth login`) for a gated model, or give a folder with config.json."
        ) from None


def _needs_trust(name: str) -> UsageError:
    return UsageError(f"{name} needs its own code to run. Read it, then pass --trust-remote-code.")


def _build(transformers: Any, config: Any, request: Request, assumptions: list[str]) -> Any:
    stored = getattr(config, "dtype", None) or torch.float32
    dtype = parse_dtype(request.weights_type, "--weights-type") if request.weights_type else stored
    named = (getattr(config, "architectures", None) or [""])[0]
    remote = [key for key in getattr(config, "auto_map", None) or () if key.startswith("AutoModelFor")]
    known = [
        head
        for head in (getattr(transformers, f"AutoModelFor{task}") for task in _HEADS)
        if type(config) in head._model_mapping
    ]
    if remote and request.trust_remote_code:
        model = getattr(transformers, remote[0]).from_config(config, dtype=dtype, trust_remote_code=True)
    elif _HAS_LOSS.search(named) and hasattr(transformers, named):
        model = getattr(transformers, named)._from_config(config, dtype=dtype)
    elif known:
        model = known[0].from_config(config, dtype=dtype, trust_remote_code=False)
    elif remote:
        raise _needs_trust(request.target.name)
    else:
        raise UsageError(f"leanstep knows no loss for {named or config.model_type}. {_OWN_FILE}")
    size = sum(parameter.numel() for parameter in model.parameters())
    assumptions.append(
        f"The model is {type(model).__name__}, {size:,} parameters, built from the config with "
        f"{str(dtype).removeprefix('torch.')} weights"
        + ("." if request.weights_type else ", as from_pretrained loads them (--weights-type).")
    )
    return model


def _batch(model: Any, request: Request, assumptions: list[str]) -> dict[str, torch.Tensor]:
    config, kind, name = model.config, model.main_input_name, type(model).__name__
    rows = request.batch_size or _BATCH_SIZE
    text = config.get_text_config()
    if kind == "input_ids":
        length = _length(request, text)
        inputs = _tokens(text, rows, length)
        described = f"{length} tokens with no padding (--seq-len)"
        if hasattr(config, "vision_config"):
            described += " and no images"
    elif kind == "pixel_values" and "ImageClassification" in name:
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else tuple(size)
        inputs = torch.randn(rows, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)
        length, described = 1, "one {} x {} image".format(*sides)
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        inputs = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)
        length = request.seq_len or min(_TRANSCRIPT_TOKENS, config.max_target_positions)
        described = f"one full spectrogram and {length} target tokens (--seq-len)"
    elif kind == "input_values":
        inputs = torch.randn(rows, _AUDIO_SECONDS * _SAMPLE_RATE, dtype=model.dtype)
        length = request.seq_len or _TRANSCRIPT_TOKENS
        described = f"{_AUDIO_SECONDS} s of audio at 16 kHz and {length} target tokens (--seq-len)"
    else:
        raise UsageError(f"leanstep cannot make up a batch for {name}. {_OWN_FILE}")
    assumptions.append(f"A batch is {rows} rows (--batch-size), each {described}; the loss is the model's.")
    if "QuestionAnswering" in name:
        spans = {key: torch.randint(length, (rows,)) for key in ("start_positions", "end_positions")}
        return {kind: inputs, **spans}
    if "Classification" not in name:
        return {kind: inputs, "labels": _tokens(text, rows, length)}
    shape = (rows, length) if "Token" in name else (rows,)
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0  # a decoder's classifier refuses a batch without one
    labels = torch.randint(config.num_labels, shape) if config.num_labels > 1 else torch.randn(shape)
    return {kind: inputs, "labels": labels}


def _length(request: Request, config: Any) -> int:
    longest = getattr(config, "max_position_embeddings", None) or 0
    is_learned = longest > 0 and not getattr(config, "rope_parameters", None)
    if request.seq_len and is_learned and request.seq_len > longest:
        raise UsageError(f"{request.target.name} takes at most {longest} tokens. Lower --seq-len.")
    return request.seq_len or min(_SEQ_LEN, longest if longest > 0 else _SEQ_LEN)


def _tokens(config: Any, rows: int, length: int) -> torch.Tensor:
    return torch.randint(1, config.vocab_size, (rows, length))
