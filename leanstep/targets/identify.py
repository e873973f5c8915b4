"""Decide what a target is by reading it. Nothing of it runs here."""

import ast
import difflib
import re
from pathlib import Path

from leanstep.core.errors import UsageError
from leanstep.targets.request import TargetSpec
from leanstep.targets.syntax import bound_names, last_name, walk_scope
from leanstep.targets.user_code import parse_file

_WORKLOAD_NAMES = {"build_model", "build_batch", "BATCH_SIZE"}
_IMPORTABLE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_FORMS = "Give a script or workload file, FILE.py:Model, package.module:factory or hf:NAME."


def identify(text: str, *, has_inputs: bool = False, has_script_args: bool = False) -> TargetSpec:
    if text.startswith("hf:"):
        if not text[3:].strip():
            raise UsageError("hf: needs a name or a folder, such as hf:openai-community/gpt2.")
        return TargetSpec("hub", text[3:].strip())
    path = Path(text).expanduser()
    if _exists(path):
        return _identify_path(path, has_inputs, has_script_args)
    if match := re.fullmatch(r"(?is)(.*?\.py):(.*)", text):
        path, expression = Path(match[1]).expanduser(), match[2]
        if not _exists(path):
            raise _missing(path)
        parse_file(path)
        return TargetSpec("model", str(path), _checked(expression))
    module, colon, expression = text.partition(":")
    if colon and _IMPORTABLE.fullmatch(module) and not expression.startswith(("\\", "/")):
        return TargetSpec("model", module, _checked(expression))
    raise _missing(path)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # an expression too long for a file name
        return False


def _checked(expression: str) -> str:
    expression = expression.strip()
    if len(expression) > 1 and expression[0] == expression[-1] in "'\"":  # cmd.exe passes quotes on
        expression = expression[1:-1]
    try:
        ast.parse(expression or "None", mode="eval")
    except SyntaxError:
        raise UsageError(
            f"{expression!r} is not a Python expression. Write a name or a call, "
            "such as model.py:'UNet(3, 2)'."
        ) from None
    return expression


def _missing(path: Path) -> UsageError:
    neighbours = [str(file) for file in path.parent.glob("*.py")] if _exists(path.parent) else []
    if close := difflib.get_close_matches(str(path), neighbours, n=1, cutoff=0.8):
        return UsageError(f"There is no file {path}. Did you mean {close[0]}?")
    if not path.suffix and len(path.parts) == 2 and not _exists(path.parent):
        return UsageError(f"There is no file {path}. For a model on the Hugging Face Hub, write hf:{path}.")
    return UsageError(f"There is no file {path}. {_FORMS}")


def _identify_path(path: Path, has_inputs: bool, has_script_args: bool) -> TargetSpec:
    if path.is_dir():
        if (path / "config.json").is_file():
            return TargetSpec("hub", str(path))
        raise UsageError(f"{path} is a folder with no config.json. {_FORMS}")
    if path.name == "config.json":
        return TargetSpec("hub", str(path.parent))
    if path.suffix == ".ipynb":
        raise UsageError(
            f"{path} is a notebook. Export it with `jupyter nbconvert --to script`, "
            "or call leanstep.plan(model, optimizer, loss_fn, batch) inside it."
        )
    if path.suffix in {".json", ".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx"}:
        raise UsageError(f"{path} is no Python file, and leanstep needs the model's code. {_FORMS}")
    tree = parse_file(path)
    defined = _WORKLOAD_NAMES & {name for statement in tree.body for name in bound_names(statement)}
    if defined == _WORKLOAD_NAMES and not has_script_args:
        return TargetSpec("workload", str(path))
    if has_inputs:
        return TargetSpec("model", str(path))
    if has_script_args or trains(tree):
        return TargetSpec("script", str(path))
    if defined - {"BATCH_SIZE"} and not (defined == {"build_model"} and _runs_something(tree)):
        return TargetSpec("workload", str(path))  # an incomplete one: loading it says what is missing
    if _runs_something(tree) and not _defines_models_only(tree):
        return TargetSpec("script", str(path))
    return TargetSpec("model", str(path))


def trains(tree: ast.Module) -> bool:
    """Whether running the file looks like training, and not just like defining things."""
    calls = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    names = set(map(last_name, calls))
    has_trainer = any(name.endswith(("Trainer", "LightningCLI")) for name in names)
    return _runs_something(tree) and (has_trainer or not names.isdisjoint({"backward", "fit", "step"}))


def _runs_something(tree: ast.Module) -> bool:
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    return any(
        isinstance(node, ast.For | ast.While | ast.Raise)
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
        or (isinstance(node, ast.Call) and last_name(node.func) in functions)
        for statement in tree.body
        for node in walk_scope(statement)
    )


def _defines_models_only(tree: ast.Module) -> bool:
    """A model file may end with a smoke test, but has no optimizer, arguments or loop of its own."""
    names = {last_name(node) for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute)}
    loops = any(isinstance(node, ast.For | ast.While) for top in tree.body for node in walk_scope(top))
    has_forward = any(isinstance(node, ast.FunctionDef) and node.name == "forward" for node in ast.walk(tree))
    return has_forward and not loops and not names & {"optim", "optimizer", "parse_args", "DataLoader"}
