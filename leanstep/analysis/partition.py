"""Find a model's blocks from what its modules were seen to do, and the order to recompute them in."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache

from torch import Tensor, nn

from leanstep import _torch
from leanstep.analysis.profile import ForwardProfile
from leanstep.backends.backend import stored_bytes
from leanstep.core.reasons import Code, Reason
from leanstep.runtime.blocks import CALL_SECONDS, Block, is_chain

_LONGEST_CHAIN_SEARCHED = 12
_NEGLIGIBLE_SHARE = 1e-3  # of all that is saved for backward
_WEIGHT_COPIES = 4  # of a streamed block at once: its own and the next one's weights, and two gradients


class Partitioner:
    def __init__(self, model: nn.Module, profile: ForwardProfile, barred: Mapping[str, str]) -> None:
        self.root, self.profile = Block("", model), profile
        self.unsafe = dict(profile.unsafe)
        for name, reason in barred.items():
            self.unsafe |= dict.fromkeys(Block.find(model, name).modules(), Reason(reason))
        self.calls_of = cache(profile.calls_of)
        self.saved_bytes = cache(self._saved_bytes)
        self.saving = cache(self._saving)
        self.own_weights = cache(self._own_weights)
        self.obstacle = cache(self._obstacle)
        self.modules = cache(Block.modules)
        self._children = cache(_children)
        self._can_span = cache(self._is_chain_alone)
        self.total = self._bytes({storage for _, storage in profile.saves})

    def _bytes(self, storages: set[int]) -> int:
        return sum(self.profile.sizes.get(storage, 0) for storage in storages)

    def _saves(self, block: Block) -> list[int]:
        return [index for call in self.calls_of(block) for index in range(call.first_save, call.last_save)]

    def _inputs(self, block: Block) -> list[int]:
        return [s for call in self.calls_of(block) if call.last_save > call.first_save for s in call.inputs]

    def _saved_bytes(self, block: Block) -> int:
        """By its largest call, since calls are recomputed one at a time."""
        saves = self.profile.saves
        return max(
            (self._bytes({s for _, s in saves[c.first_save : c.last_save]}) for c in self.calls_of(block)),
            default=0,
        )

    def _saving(self, block: Block) -> int:
        saved = {self.profile.saves[index][1] for index in self._saves(block)}
        return max(1, self._bytes(saved) - self._bytes(set(self._inputs(block))))

    def _own_weights(self, block: Block) -> list[Tensor]:
        """Parameters that are read nowhere but inside the block."""
        modules = [module for _, module in block.named_modules()]
        if any(isinstance(module, nn.RNNBase) for module in modules):
            return []  # cuDNN wants them in one buffer
        parameters = dict.fromkeys(
            p for m in modules for p in _torch.own_parameters(m).values() if p is not None
        )
        dense = (p for p in parameters if p not in self.profile.sparse_gradients)
        return [parameter for parameter in dense if self.is_read_only_in(parameter, [block])]

    def is_read_only_in(self, parameter: Tensor, blocks: list[Block]) -> bool:
        calls = [call for block in blocks for call in self.calls_of(block)]
        return all(any(c.start <= t < c.end for c in calls) for t in self.profile.reads.get(parameter, [-1]))

    def holders(self, parameter: Tensor) -> list[Block]:
        """The modules that have it as a parameter of their own."""
        found = self.root.named_modules()
        return [
            Block(n, m) for n, m in found if any(p is parameter for p in _torch.own_parameters(m).values())
        ]

    def _obstacle(self, block: Block) -> str:
        """Why the block cannot be run twice; empty if it can."""
        for name, module in block.named_modules() if self.unsafe else ():
            reason = self.unsafe.get(module)
            # A block's own hooks run outside the part that is repeated.
            if reason and not (module is block.module and reason.code is Code.FORWARD_HOOK):
                return f"{name or 'the model'} {reason}"
        return ""

    def _is_chain_alone(self, block: Block) -> bool:
        """Whether this is a chain whose children run only as part of it."""
        times, children = len(self.calls_of(Block(block.path, block.module))), list(block.module.children())
        distinct = is_chain(block.module) and len(children) == len(_torch.named_children(block.module))
        return distinct and times > 0 and all(len(self.profile.calls.get(c, ())) == times for c in children)

    def _split(self, block: Block, size: Callable[[Block], int], limit: float) -> Iterator[Block]:
        children = self._children(block)
        if self.calls_of(block) and not self.obstacle(block) and (size(block) <= limit or not children):
            yield block
        elif not self._can_span(block):
            for child in children:
                yield from self._split(child, size, limit)
        else:
            start = 0
            while start < len(children):
                stop = start + 1
                while stop < len(children):
                    longer = Block(block.path, block.module, (start, stop + 1))
                    # Only layers are joined: a child with children of its own is a block already.
                    layers = not any(self._children(child) for child in children[start : stop + 1])
                    if not (layers or len(children) > 64) or size(longer) > limit or self.obstacle(longer):
                        break
                    stop += 1
                if stop - start > 1:
                    yield Block(block.path, block.module, (start, stop))
                else:
                    yield from self._split(children[start], size, limit)
                start = stop

    def _best(
        self, size: Callable[[Block], int], total: int, peak: Callable[[list[Block]], int]
    ) -> list[Block]:
        """The split with the lowest estimated peak. Coarser ones win ties, as they cost fewer calls."""
        best: list[Block] = []
        lowest, limit, tried = float(peak(best)), float(total), set()
        while limit > total * _NEGLIGIBLE_SHARE:
            limit /= 1.5
            blocks = list({(b.module, b.span): b for b in self._split(self.root, size, limit)}.values())
            if (key := tuple(blocks)) not in tried and (estimate := peak(blocks)) < 0.97 * lowest:
                best, lowest = blocks, estimate
            tried.add(key)
        return sorted(best, key=lambda block: self.calls_of(block)[0].start)

    def _kept(self, blocks: list[Block]) -> int:
        dropped = {index for block in blocks for index in self._saves(block)}
        kept = {storage for index, (_, storage) in enumerate(self.profile.saves) if index not in dropped}
        return self._bytes(kept.union(*map(self._inputs, blocks)))

    def activation_blocks(self) -> list[Block]:
        def peak(blocks: list[Block]) -> int:
            # Backward adds gradients to the block that it is working on.
            return self._kept(blocks) + max(map(self.saved_bytes, blocks), default=0) * 5 // 4

        blocks = self._best(self.saved_bytes, self.total, peak)
        return [block for block in blocks if self.saved_bytes(block) > 0]

    def weight_blocks(self) -> list[Block]:
        def weights(block: Block) -> int:
            return sum(map(stored_bytes, self.own_weights(block)))

        def size(block: Block) -> int:
            return self.saved_bytes(block) + _WEIGHT_COPIES * weights(block)

        def peak(blocks: list[Block]) -> int:
            blocks = [block for block in blocks if weights(block)]
            resident = total - sum(map(weights, blocks))
            return 2 * resident + self._kept(blocks) + max(map(size, blocks), default=0)

        total = sum(map(stored_bytes, self.root.module.parameters()))
        blocks = self._best(size, self.total + _WEIGHT_COPIES * total, peak)
        return [block for block in blocks if weights(block) > total * _NEGLIGIBLE_SHARE / 10]

    def _parts(self, block: Block) -> Iterator[Block]:
        """The block, and everything inside it that could be recomputed on its own."""
        if self.saved_bytes(block) > self.total * _NEGLIGIBLE_SHARE / 10:
            yield block
        children = self._children(block)
        if self._can_span(block) and len(children) <= _LONGEST_CHAIN_SEARCHED:
            first, last = block.span or (0, len(children))
            for start in range(first, last):
                for stop in range(start + 2, last + (start > first)):
                    yield Block(block.path, block.module, (start, stop))
        for child in children:
            yield from self._parts(child)

    def _seconds(self, block: Block) -> float:
        """Recomputation stops at the last saved tensor."""
        elapsed, saves = self.profile.elapsed, self.profile.saves
        return sum(
            CALL_SECONDS + elapsed[saves[call.last_save - 1][0]] - elapsed[call.start]
            for call in self.calls_of(block)
            if call.last_save > call.first_save
        )

    def recomputation_order(self, blocks: list[Block], *, whole: bool = False) -> list[list[Block]]:
        """Growing sets of blocks, best saving per second first. A larger block replaces its parts."""
        references = Counter(storage for _, storage in self.profile.saves)
        covered: dict[int, Block] = {}  # the chosen block that drops each saved tensor
        chosen: dict[Block, None] = {}

        def change(block: Block) -> tuple[float, Counter[int], set[Block]]:
            saves = self._saves(block)
            replaced = {covered[index] for index in saves if index in covered}
            inside = set(saves)
            if block in replaced or any(not inside.issuperset(self._saves(other)) for other in replaced):
                return 0.0, Counter(), set()
            delta = Counter(self._inputs(block))
            delta.subtract(self.profile.saves[index][1] for index in saves if index not in covered)
            delta.subtract(storage for other in replaced for storage in self._inputs(other))
            saving = sum(
                self.profile.sizes.get(storage, 0)
                * ((references[storage] > 0) - (references[storage] + by > 0))
                for storage, by in delta.items()
            )
            if block not in blocks_set and saving < self.total * _NEGLIGIBLE_SHARE:
                saving = 0
            seconds = max(self._seconds(block) - sum(map(self._seconds, replaced)), CALL_SECONDS / 10)
            # Rounded, so that equal layers tie and the earlier goes first: it is needed again last.
            return float(f"{max(saving, 0) / seconds:.2g}"), delta, replaced

        blocks_set = set(blocks)
        parts = (
            blocks
            if whole
            else [part for block in blocks for part in self._parts(block) if self._saves(part)]
        )
        queue = [(-change(part)[0], index, part) for index, part in enumerate(parts)]
        heapq.heapify(queue)
        order = []
        while queue:
            promised, index, part = heapq.heappop(queue)
            rate, delta, replaced = change(part)
            if rate < -promised:
                heapq.heappush(queue, (-rate, index, part))
            elif rate > 0:
                references.update(delta)
                covered |= dict.fromkeys(self._saves(part), part)
                chosen = {block: None for block in (*chosen, part) if block not in replaced}
                order.append(list(chosen))
        return order


def _children(block: Block) -> list[Block]:
    prefix = f"{block.path}." if block.path else ""
    children = [Block(prefix + name, child) for name, child in block.module.named_children()]
    return children if block.span is None else children[slice(*block.span)]
