"""Edit source files in memory, statement by statement, and show the result as a unified diff."""

import ast
import difflib
import re
from collections import defaultdict

from leanstep.targets.script.slicing import parsed
from leanstep.targets.syntax import blocks_of, last_name
from leanstep.targets.user_code import read_source, short_path

_GONE = "\0"
_PLUMBING = {"backward", "step", "zero_grad", "update", "unscale_", "clip_grad_norm_"}


class Edits:
    def __init__(self) -> None:
        self._replaced: dict[str, dict[ast.stmt, str]] = defaultdict(dict)
        self._inserted: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))

    def replace(self, file: str, statement: ast.stmt, text: str) -> None:
        self._replaced[file][statement] = text

    def remove(self, file: str, statement: ast.stmt) -> None:
        self._replaced[file].setdefault(statement, "")

    def insert(self, file: str, beside: ast.stmt, text: str, *, after: bool = False) -> None:
        line = read_source(file).split("\n")[beside.lineno - 1]
        indent = line[: len(line) - len(line.lstrip())]
        index = (beside.end_lineno or beside.lineno) if after else beside.lineno - 1
        self._inserted[file][index] += [indent + part for part in text.split("\n")]

    def diff(self) -> str:
        """Raises SyntaxError if the edits do not leave valid Python."""
        lines: list[str] = []
        for file in dict.fromkeys([*self._inserted, *self._replaced]):
            before = read_source(file).split("\n")
            after = self._edited(file, before)
            ast.parse("\n".join(after))
            name = short_path(file)
            old, new = (text[:-1] if not text[-1] else text for text in (before, after))
            lines += difflib.unified_diff(old, new, name + "\t", name + "\t", n=1, lineterm="")
        return "\n".join(line.rstrip("\t") if " " not in line[4:] else line for line in lines)

    def _edited(self, file: str, source: list[str]) -> list[str]:
        replaced, lines = dict(self._replaced[file]), list(source)
        _close_gaps(parsed(file), replaced)
        for statement in sorted(replaced, key=lambda s: (s.lineno, s.col_offset), reverse=True):
            first, last = statement.lineno - 1, (statement.end_lineno or statement.lineno) - 1
            head = lines[first].encode()[: statement.col_offset].decode()  # offsets count UTF-8 bytes
            tail = lines[last].encode()[statement.end_col_offset :].decode()
            indent = head[: len(head) - len(head.lstrip())]
            text = replaced[statement].replace("\n", "\n" + indent) or _GONE
            lines[first : last + 1] = [head + text + re.sub(r"^\s*#.*", "", tail), *[_GONE] * (last - first)]
        result = []
        for index, line in enumerate([*lines, _GONE]):
            result += self._inserted[file].get(index, [])
            line = re.sub(rf"{_GONE}\s*;\s*|\s*;\s*{_GONE}", "", line)
            if _GONE not in line and (line.strip() or line == source[index]):
                result += line.split("\n")
        return result


def _close_gaps(node: ast.AST, replaced: dict[ast.stmt, str]) -> None:
    """Remove `if` and `with` statements that have nothing left to do, and keep other blocks valid."""
    blocks = blocks_of(node)
    for statement in (statement for block in blocks for statement in block):
        if statement not in replaced:
            _close_gaps(statement, replaced)
    inside = [statement for block in blocks for statement in block]
    kept = [replaced[s] for s in inside if replaced.get(s)]
    is_wrapper = isinstance(node, ast.With) or (isinstance(node, ast.If) and not kept)
    is_spent = all(s in replaced or (isinstance(node, ast.If) and _is_plumbing(s)) for s in inside)
    if isinstance(node, ast.stmt) and is_wrapper and is_spent and any(s in replaced for s in inside):
        for statement in inside:
            replaced.pop(statement, None)
        replaced[node] = "\n".join(kept)
        return
    for block in blocks:
        if all(replaced.get(statement) == "" for statement in block):
            replaced[block[0]] = "pass"


def _is_plumbing(statement: ast.stmt) -> bool:
    """Such as the branch for a loss scaler that this run did not use."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or last_name(call.func) not in _PLUMBING:
        return False
    return bool(re.search("(?i)scaler|opt|backward|grad", ast.unparse(call.func)))
