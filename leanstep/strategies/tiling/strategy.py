"""The settings of tiling, and how it attaches to a step."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from torch import Tensor

from leanstep.analysis.analysis import Analysis
from leanstep.analysis.splits import guess_axes
from leanstep.backends.backend import size_of
from leanstep.core import trees
from leanstep.core.figures import Numerics
from leanstep.core.resources import Resource
from leanstep.runtime.blocks import Block
from leanstep.runtime.hooks import Hooks, Layer
from leanstep.runtime.splitting import Split
from leanstep.strategies.base import Declined, Strategy, rejected
from leanstep.strategies.compiling import compiled_blocks
from leanstep.strategies.tiling.blocks import WIDENING, wrap_blocks
from leanstep.strategies.tiling.estimates import resize_tiles
from leanstep.strategies.tiling.graph import NAME
from leanstep.strategies.tiling.partition import Sizes
from leanstep.strategies.tiling.scope import Tiler
from leanstep.strategies.tiling.seen import Seen
from leanstep.tracing.estimate import Estimate
from leanstep.units import GIB, KIB

_LARGEST_TILE, _SMALLEST_TILE, _LEVELS = 16 * GIB, 16 * KIB, 10
_LARGE_TENSORS_IN_A_TILE = 64  # a tensor smaller than this share of a tile starts no region
_FEWEST_ROWS = 8  # for tiles along the batch to save more than recomputed blocks do
_WORTH_TILING = 0.05  # of the weights' size
_TILES_TO_VERIFY = 3
_TILES_TO_RECORD = 7  # odd, so that a tile seldom has the shape of a weight
_UNSEEN_PAIRS = 4  # matrices that a contrastive loss holds at once


@dataclass(frozen=True)
class Tiling(Strategy):
    """Run what is independent along some axis in tiles, and redo each tile in backward.

    GradCache (Gao et al., 2021), tiled MLPs and chunked losses each do this for one pattern. Here
    the regions come from the operators of each step. They run their forward pass twice.
    """

    name = NAME
    role = "graded"
    layer = Layer.TILES
    claims = frozenset({Resource.OPERATOR_ORDER})
    lowers = frozenset({"activations", "logits", "pairs"})
    helps_evaluation = True

    tile: int | None = None  # bytes that the operators of one tile may make, added up
    across_blocks: bool | None = None  # a region goes on through blocks, where it would end with each
    keep_draws: bool | None = None  # random operators run whole, and so draw what the plain loop's would
    tiles: int | None = None  # in each region, whatever their size

    def __post_init__(self) -> None:
        if any(value is not None and value < 1 for value in (self.tile, self.tiles)):
            raise ValueError("tile and tiles must be positive")

    @classmethod
    def candidates(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if reason := cls().obstacle(analysis):
            raise rejected(reason)
        if not _is_worth_tiling(analysis):
            raise Declined("The activations are too small to be worth it.")
        if _rows(analysis) >= _FEWEST_ROWS and _is_split(analysis):
            raise Declined("Micro-batches save the same without a second forward pass.")
        family = cls._family(analysis, across_blocks=_has_many_whole_rows(analysis))
        if not (analysis.profile.draws_random and analysis.options.owns_loop):
            return [family]
        return [family, [replace(setting, keep_draws=True) for setting in family]]

    @classmethod
    def fallbacks(cls, analysis: Analysis) -> Sequence[Sequence[Self]]:
        if cls().obstacle(analysis) or not _is_worth_tiling(analysis):
            return ()
        if _rows(analysis) >= _FEWEST_ROWS and _is_split(analysis):
            family = cls._family(analysis, across_blocks=False)
            return [[replace(s, keep_draws=analysis.profile.draws_random or None) for s in family]]
        other = cls._family(analysis, across_blocks=not _has_many_whole_rows(analysis))
        return [other] if analysis.blocks else ()

    @classmethod
    def precaution(cls, analysis: Analysis, room: int) -> Self | None:
        """The loss may compare every row with every other."""
        if _UNSEEN_PAIRS * 4 * _rows(analysis) ** 2 <= room or cls().obstacle(analysis):
            return None
        return cls(max(room // 4, _SMALLEST_TILE), keep_draws=True)

    @classmethod
    def _family(cls, analysis: Analysis, *, across_blocks: bool) -> list[Self]:
        first = min(_LARGEST_TILE, 1 << (max(_activation_bytes(analysis), 2).bit_length() - 1))
        sizes = dict.fromkeys(max(first >> level, _SMALLEST_TILE) for level in range(_LEVELS))
        keeps = analysis.profile.draws_random and not analysis.options.owns_loop
        return [cls(size, across_blocks or None, keeps or None) for size in sizes]

    def obstacle(self, analysis: Analysis) -> str:
        return "" if analysis.profile.sees_saves else "the step takes gradients with torch.func"

    def _tile(self, analysis: Analysis) -> int:
        return self.tile or max(_SMALLEST_TILE, min(GIB, _activation_bytes(analysis) // 16))

    def resident_weights(self, analysis: Analysis) -> Collection[Tensor]:
        return analysis.fact(_weights_of_heads)

    def apply(self, hooks: Hooks, analysis: Analysis) -> None:
        tile = self._tile(analysis)
        sizes = Sizes(tile, tile // _LARGE_TENSORS_IN_A_TILE, tile, self.tiles)
        seen, known = Seen(), analysis.fact(_seen)
        hooks.before_forward.append(lambda _: known.update({self: seen}))  # the latest pass is described
        tiler = Tiler(sizes, seen.note_region, keeps_draws=bool(self.keep_draws))
        tiler.on_whole = seen.note_whole
        hooks.before_forward.append(tiler.adapt)
        hooks.around_forward.insert(0, tiler.scope)
        hooks.around_step.append(partial(_before_update, tiler, hooks.parameters))
        hooks.after_loss.append(tiler.finish)
        hooks.has_modes = True
        compiled = compiled_blocks(analysis) if Resource.OPERATORS in hooks.claims else ()
        heads = {block for block in analysis.blocks if _is_head(analysis, block)}
        wrap_blocks(hooks, tiler, analysis.blocks, heads, compiled, across=bool(self.across_blocks))

    def for_sample(self, sample: Any, analysis: Analysis) -> Self:
        share = trees.elements(sample) / max(trees.elements(analysis.workload.batch), 1)
        # Matrices of pairs shrink with the square.
        return replace(self, tile=max(1, int(self._tile(analysis) * share**2)), tiles=_TILES_TO_VERIFY)

    def recorded_as(self, analysis: Analysis) -> Self:
        """Small enough to find the regions of any setting, in so few tiles that their count hardly shows."""
        tile = self._family(analysis, across_blocks=False)[-3:][0].tile
        return replace(self, tile=tile, tiles=_TILES_TO_RECORD)

    def is_estimated(self) -> bool:
        return self.tiles is None

    def estimate(self, estimate: Estimate, analysis: Analysis) -> None:
        tile = self._tile(analysis)
        resize_tiles(estimate, tile, tile // _LARGE_TENSORS_IN_A_TILE)

    def estimated_saving(self, analysis: Analysis) -> float:
        return max(1, _activation_bytes(analysis) - self._tile(analysis) // 2)

    def describe(self, analysis: Analysis) -> str:
        return analysis.fact(_seen)[self].describe()

    def numerics(self, analysis: Analysis) -> Numerics:
        draws_anew = analysis.profile.draws_random and not self.keep_draws
        return "other_random_draws" if draws_anew else "reordered_sums"


def _activation_bytes(analysis: Analysis) -> int:
    return max(analysis.partitioner.total, *analysis.profile.sizes.values(), 0)


def _is_worth_tiling(analysis: Analysis) -> bool:
    weights = sum(parameter.nbytes for parameter in analysis.workload.parameters())
    return _activation_bytes(analysis) >= max(4 * _SMALLEST_TILE, _WORTH_TILING * weights)


def _is_split(analysis: Analysis) -> bool:
    split = analysis.split
    if not (analysis.options.owns_loop and isinstance(split, Split)) or split.logs:
        return False
    # A term that no row affects may have inputs of its own, which hold memory too.
    return not split.has_constant or len(split.axes) == len(trees.tensors_in(analysis.workload.batch))


def _rows(analysis: Analysis) -> int:
    batch, split = analysis.workload.batch, analysis.split
    return (split if isinstance(split, Split) else Split(next(guess_axes(batch), {}))).rows(batch)


def _has_many_whole_rows(analysis: Analysis) -> bool:
    """Whether tiles along the batch are likely to be the best."""
    return not analysis.profile.buffers_changed and _rows(analysis) >= _FEWEST_ROWS


def _is_head(analysis: Analysis, block: Block) -> bool:
    """Whether its result is far larger than its input, and than its weights."""
    partitioner, sizes = analysis.partitioner, analysis.profile.sizes
    for call in partitioner.calls_of(block):
        taken = max((sizes.get(storage, 0) for storage in call.inputs), default=0)
        if 0 < WIDENING * taken <= sizes.get(call.output, 0):
            return sizes[call.output] >= sum(map(size_of, partitioner.own_weights(block)))
    return False


def _weights_of_heads(analysis: Analysis) -> list[Tensor]:
    """A streamed block would return its result whole."""
    heads = filter(partial(_is_head, analysis), analysis.partitioner.weight_blocks())
    return [weight for block in heads for weight in analysis.partitioner.own_weights(block)]


def _seen(analysis: Analysis) -> dict[Tiling, Seen]:
    return defaultdict(Seen)


@contextmanager
def _before_update(tiler: Tiler, weights: Any) -> Iterator[None]:
    yield
    for graph in list(tiler.unfinished):
        graph.before_update(weights)
    tiler.unfinished.clear()
