"""Guess which axis of each input holds the rows of the batch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations, islice, product
from typing import Any

import torch
from torch import Tensor

from leanstep.core import trees
from leanstep.runtime.splitting import Axes


def guess_axes(
    batch: Any, *, single_row: bool = False, bytes_along: Mapping[int, int] | None = None
) -> Iterator[Axes]:
    """Ways to read the batch, likeliest first. Of inputs with unrelated sizes, the costliest is taken."""
    leaves = trees.leaves(batch)
    tensors = {
        p: t for p, t in leaves.items() if isinstance(t, Tensor) and t.dim() and t.layout == torch.strided
    }
    if tensors and all(len(tensor) == 1 for tensor in tensors.values()):
        if single_row:
            yield dict.fromkeys(tensors, 0)
        return
    later: list[Axes] = []
    for rows in _likely_sizes(batch, tensors, bytes_along or {}):
        lists = {path: 0 for path, items in lists_in(batch).items() if len(items) == rows}
        choices = {
            path: [axis for axis, size in enumerate(tensor.shape[:3]) if size == rows]
            for path, tensor in tensors.items()
            if rows in tensor.shape[:3] and not any(path[: len(outer)] == outer for outer in lists)
        }
        first, second = ({p: axes[min(i, len(axes) - 1)] for p, axes in choices.items()} for i in (0, 1))
        likely = [first | lists] + ([second | lists] if second != first else [])
        yield from likely
        # An input may have as many rows as the batch by coincidence.
        for left_out in (*combinations(likely[0], 1), *combinations(likely[0], 2)):
            later.append({path: axis for path, axis in likely[0].items() if path not in left_out})
        mixed = (dict(zip(choices, axes, strict=True)) | lists for axes in product(*choices.values()))
        later += [axes for axes in islice(mixed, 8) if axes not in likely]
    yield from filter(None, later)


def _likely_sizes(batch: Any, tensors: dict[trees.Path, Tensor], bytes_along: Mapping[int, int]) -> list[int]:
    shared = Counter(size for tensor in tensors.values() for size in dict.fromkeys(tensor.shape[:2]))
    for path, items in lists_in(batch).items():
        outside = [tensor for own, tensor in tensors.items() if own[: len(path)] != path]
        if not outside or any(len(items) in tensor.shape[:2] for tensor in outside):
            # The items' own sizes, such as each image's number of boxes, count once at most.
            shared[len(items)] += 1 if len(outside) == len(tensors) else len(tensors)
    sizes = [size for size, _ in shared.most_common(3) if size > 1]

    if not sizes:
        return []
    # Such as the interior points beside the boundary's.
    lists = [path for path, items in lists_in(batch).items() if len(items) == sizes[0]]
    loose = (t for path, t in tensors.items() if not any(path[: len(outer)] == outer for outer in lists))
    apart = max((len(tensor) for tensor in loose if sizes[0] not in tensor.shape[:2]), default=0)
    if apart > sizes[0] and bytes_along.get(apart, 0) > bytes_along.get(sizes[0], 0):
        sizes.insert(0, apart)
    return list(dict.fromkeys(sizes))


def lists_in(node: Any, path: trees.Path = ()) -> dict[trees.Path, Any]:
    """Lists that may hold one item per row. A batch that is itself a list of tensors holds fields."""
    parts = trees.children(node)
    if parts is None:
        return {}
    alike = len({type(part) for part in parts.values()}) == 1
    if type(node) in (list, tuple) and alike and (path or not isinstance(node[0], Tensor)):
        return {path: node}
    return {p: items for key, part in parts.items() for p, items in lists_in(part, (*path, key)).items()}


def axes_of_parts(batch: Any, parts: list[Any]) -> Axes | None:
    """The axes along which a custom splitter has cut, if all that it did was cut every input into rows."""
    whole, pieces = trees.leaves(batch), [trees.leaves(part) for part in parts]
    if any(piece.keys() != whole.keys() for piece in pieces):
        return None
    axes: dict[trees.Path, int] = {}
    for path, leaf in whole.items():
        cut = [piece[path] for piece in pieces]
        if all(part is leaf for part in cut):
            continue
        if not all(isinstance(t, Tensor) and t.layout == torch.strided for t in (leaf, *cut)):
            return None
        differing = [
            axis for axis in range(leaf.dim()) if cut[0].shape[axis : axis + 1] != (leaf.size(axis),)
        ]
        if len(differing) != 1 or not _are_slices(leaf, cut, differing[0]):
            return None
        axes[path] = differing[0]
    return axes if len({whole[path].size(axis) for path, axis in axes.items()}) == 1 else None


def _are_slices(whole: Tensor, parts: list[Tensor], axis: int) -> bool:
    sizes = [part.size(axis) for part in parts]
    if sum(sizes) != whole.size(axis):
        return False
    # Indices may have been renumbered, as the edges of a graph are. Other values are not worth reading.
    return whole.is_floating_point() or all(map(torch.equal, whole.split(sizes, axis), parts))
