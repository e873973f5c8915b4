"""A model with no training code: build it, then make up a batch, a loss and an optimizer."""

import ast
import dataclasses
import inspect
import shlex
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from leanstep.core.errors import TraceError, UsageError
from leanstep.core.trees import describe, leaves
from leanstep.runtime.workload import Workload
from leanstep.targets.candidates import (
    candidate_names,
    first_layer,
    guess_call,
    guess_inputs,
    required_arguments,
)
from leanstep.targets.identify import trains
from leanstep.targets.importing import import_file, import_name
from leanstep.targets.loaded import Loaded, define_loss, loop_advice, make_optimizer, parse_dtype
from leanstep.targets.request import InputSpec, Request, TargetSpec
from leanstep.targets.syntax import read_names
from leanstep.targets.user_code import cause_of, parse_file

_BATCH_SIZE = 8
_ID_TYPES = (torch.int32, torch.int64)
_LABEL_ARGUMENTS = ("labels", "targets", "target", "label", "y")
_LOSSES = {"cross_entropy": "cross_entropy", "mse": "mse_loss", "bce": "binary_cross_entropy_with_logits"}
_OWN_FILE = "For full control, `leanstep init` writes a workload file to fill in."


@dataclasses.dataclass
class _Step:
    inputs: list[InputSpec]
    batch: tuple[torch.Tensor, ...]
    source: str  # of loss_fn
    loss: str  # in words


def load_bare_model(request: Request) -> Loaded:
    assumptions: list[str] = []
    torch.manual_seed(0)
    if request.target.expression:
        namespace = _import(request, read_names(ast.parse(request.target.expression)), assumptions)
        expression = request.target.expression
    else:
        namespace, expression = _only_candidate(request, assumptions)
    model, built = _build(expression, namespace, request.target)
    size = sum(parameter.numel() for parameter in model.parameters())
    guessed = "" if built.removesuffix("()") == expression.removesuffix("()") else ", with guessed arguments"
    assumptions.append(f"The model is {built}{guessed}: {size:,} parameters.")
    optimizer, sentence = make_optimizer(request.optimizer, model)
    step = _find_step(model, request)
    inputs = zip(step.inputs, step.batch, strict=False)
    shown = " and ".join(f"{_shape(spec)} {str(t.dtype).removeprefix('torch.')}" for spec, t in inputs)
    how = "" if request.inputs else ", guessed from the first layer (--input)"
    assumptions += [f"The input is {shown}{how}.", f"The loss is {step.loss} (--loss).", sentence]
    workload = Workload(model, optimizer, define_loss(step.source), step.batch)
    return Loaded(workload, loop_advice(["loss_fn"], step.source), assumptions)


def _import(request: Request, names: list[str], assumptions: list[str]) -> dict[str, Any]:
    target = request.target
    if not target.path.is_file():
        return vars(import_name(target.name))
    tree = parse_file(target.path)
    if not trains(tree):
        return vars(import_file(target.path, None, request.script_args))
    assumptions.append(f"{target.name} also trains, so only the definitions that the model needs were run.")
    configs = [node.name for node in tree.body if isinstance(node, ast.ClassDef) and not node.bases]
    return vars(import_file(target.path, names + configs, request.script_args))


def _only_candidate(request: Request, assumptions: list[str]) -> tuple[dict[str, Any], str]:
    target = request.target
    if not target.path.is_file():
        raise UsageError(f"Name what builds the model, as in {target.name}:build_model.")
    names = candidate_names(parse_file(target.path))
    namespace = _import(request, names, assumptions)
    names = [name for name in names if not name.endswith("Loss")]
    if not names:
        raise UsageError(
            f"{target.name} neither trains nor defines a model. Name one that it imports, as in "
            f"{target.name}:Net. {_OWN_FILE}"
        )
    if len(names) == 1:
        return namespace, names[0]
    listed = f"{target.name} defines several models: {', '.join(names)}. Choose one"
    for name in names:
        try:
            model, built = _build(name, namespace, target)
            step = _find_step(model, request)
        except Exception:
            continue
        inputs = "".join(f" --input {_shape(i)}{':' + i.dtype if i.dtype else ''}" for i in step.inputs)
        chosen = shlex.quote(f"{target.name}:{built.removesuffix('()')}")
        raise UsageError(f"{listed}, such as:\n  leanstep plan {chosen}{inputs}")
    raise UsageError(f"{listed}, as {target.name}:'Name(arguments)' --input SHAPE. {_OWN_FILE}")


def _build(expression: str, namespace: dict[str, Any], target: TargetSpec) -> tuple[nn.Module, str]:
    scope = {"torch": torch, "nn": nn} | namespace
    try:
        value = eval(expression, scope)
    except NameError as error:
        if error.name not in read_names(ast.parse(expression)):
            raise
        known = candidate_names(parse_file(target.path)) if target.path.is_file() else []
        way_out = f"It has {', '.join(known)}." if known else "Check the spelling."
        raise UsageError(f"{target.name} has no {error.name}. {way_out}") from None
    if callable(value) and not isinstance(value, nn.Module):
        call = guess_call(expression, value, scope)
        if call is None:
            needed = ", ".join(required_arguments(value))
            raise UsageError(
                f"{expression} needs arguments. Put values in {target.name}:'{expression}({needed})'."
            )
        value, expression = eval(call, scope), call
    if not isinstance(value, nn.Module):
        raise UsageError(f"{expression} is a {type(value).__name__}. Name what builds a torch.nn.Module.")
    return value.train(), expression


def _find_step(model: nn.Module, request: Request) -> _Step:
    arguments = required_arguments(model.forward)
    if request.inputs:
        rows = (request.batch_size,) if request.batch_size else ()
        trials = [[InputSpec((*rows, *spec.shape[len(rows) :]), spec.dtype) for spec in request.inputs]]
    else:
        count = max(1, len([name for name in arguments if name not in _LABEL_ARGUMENTS]))
        trials = [[guess] * count for guess in guess_inputs(model, request.batch_size or _BATCH_SIZE)]
    cause = ""
    for inputs in trials:
        try:
            return _make_step(model, inputs, request)
        except (UsageError, TraceError):
            raise
        except Exception as error:
            cause = cause or cause_of(error) + "\n"
    problem = "does not take this input" if request.inputs else "takes no input that could be guessed"
    raise UsageError(
        f"{type(model).__name__} {problem}. {cause}"
        f"Give one --input for each argument of forward({', '.join(arguments)}), batch first, "
        f"such as 64x3x224x224 or 8x512:int64. {_OWN_FILE}"
    )


def _make_step(model: nn.Module, inputs: list[InputSpec], request: Request) -> _Step:
    tensors = [_make_tensor(model, spec, request.input_type) for spec in inputs]
    # Made-up ids suit the first embedding, and the model may look them up in a smaller one.
    for size in (2, 1):
        with suppress(IndexError):
            return _step_on(model, inputs, tensors, request)
        tensors = [t % size if t.dtype in _ID_TYPES else t for t in tensors]
    return _step_on(model, inputs, tensors, request)


def _step_on(
    model: nn.Module, inputs: list[InputSpec], tensors: list[torch.Tensor], request: Request
) -> _Step:
    names = ["inputs"] if len(tensors) == 1 else [f"input{n + 1}" for n in range(len(tensors))]
    call = f"model({', '.join(names)}"

    def step(labels: list[torch.Tensor], lines: list[str], loss: str) -> _Step:
        unpacked = ", ".join(names + ["labels"] * len(labels))
        body = [f"{unpacked if ',' in unpacked else f'({unpacked},)'} = batch", *lines]
        return _Step(inputs, (*tensors, *labels), "\n    ".join(["def loss_fn(model, batch):", *body]), loss)

    later = list(inspect.signature(model.forward).parameters)[len(tensors) :]
    keyword = next((name for name in later if name in _LABEL_ARGUMENTS), None)
    if keyword and request.loss in (None, "model"):
        first = tensors[0]
        labels = torch.zeros(len(first), dtype=torch.long) if first.is_floating_point() else first.clone()
        if (path := _scalar_path(_run(model, *tensors, **{keyword: labels}))) is not None:
            returned = describe(path, f"{call}, {keyword}=labels)")
            return step([labels], [f"return {returned}"], f"the model's own, given `{keyword}`")
    outputs = _run(model, *tensors)
    if request.loss in (None, "model") and (path := _scalar_path(outputs)) is not None:
        return step([], [f"return {describe(path, call + ')')}"], "the model's own")
    if request.loss == "model" or not outputs:
        raise UsageError(f"{type(model).__name__} returns no loss. Choose another --loss. {_OWN_FILE}")
    path, output = next(iter(outputs.items()))
    is_tokens = output.dim() == 3 and not tensors[0].is_floating_point()
    loss = request.loss or _guess_loss(output, tensors[0], is_tokens)
    operands = "outputs, labels"
    if loss != "cross_entropy":
        labels = torch.rand(output.shape, dtype=output.dtype)
    elif output.dim() < 2:
        raise UsageError("The output has no axis of classes for cross_entropy. Pass --loss mse or bce.")
    elif is_tokens:
        labels = torch.randint(output.shape[2], output.shape[:2])
        operands = "outputs.flatten(0, 1), labels.flatten()"
    else:
        labels = torch.randint(output.shape[1], (len(output), *output.shape[2:]))
    function = f"torch.nn.functional.{_LOSSES[loss]}"
    lines = [f"outputs = {describe(path, call + ')')}", f"return {function}({operands})"]
    which = "first output" if len(outputs) > 1 else "output"
    return step([labels], lines, f"{loss} on the {which}, {_shape(InputSpec(tuple(output.shape)))}")


def _make_tensor(model: nn.Module, spec: InputSpec, default_type: str | None) -> torch.Tensor:
    layer = first_layer(model)
    if name := spec.dtype or default_type:
        dtype = parse_dtype(name, "--input-type")
    else:
        dtype = torch.long if isinstance(layer, nn.Embedding) else next(model.parameters()).dtype
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(spec.shape, dtype=dtype)
    highest = layer.num_embeddings if isinstance(layer, nn.Embedding) and dtype.itemsize >= 4 else 2
    return torch.randint(highest, spec.shape, dtype=dtype)


def _run(model: nn.Module, *inputs: torch.Tensor, **keywords: torch.Tensor) -> dict[Any, torch.Tensor]:
    """The floating-point outputs, by path."""
    with torch.no_grad():
        outputs = leaves(model(*inputs, **keywords))
    return {path: t for path, t in outputs.items() if isinstance(t, torch.Tensor) and t.is_floating_point()}


def _scalar_path(outputs: dict[Any, torch.Tensor]) -> Any:
    return next((path for path, tensor in outputs.items() if tensor.dim() == 0), None)


def _guess_loss(output: torch.Tensor, first_input: torch.Tensor, is_tokens: bool) -> str:
    if output.dim() < 2 or (output.shape == first_input.shape and first_input.is_floating_point()):
        return "mse"
    return "cross_entropy" if output.shape[2 if is_tokens else 1] > 1 else "bce"


def _shape(spec: InputSpec) -> str:
    return "x".join(map(str, spec.shape))
