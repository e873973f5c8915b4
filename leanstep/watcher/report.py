"""What a watcher saw. It holds no tensors."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from leanstep.backends.nvml import CardMemory
from leanstep.core.figures import Finding, Footprint, TensorInfo
from leanstep.reporting import words
from leanstep.reporting.page import Cell, Drawing, Page
from leanstep.reporting.terminal import draw_categories, draw_findings, draw_list, draw_tensors
from leanstep.reporting.timeline import draw_timelines
from leanstep.units import format_size

WATCH_SCHEMA = 1


@dataclass
class WatchReport:
    device: str
    steps: int
    peak: Footprint  # of the step with the highest peak
    held_by_category: dict[str, int]  # at the end
    largest_tensors: list[TensorInfo] = field(default_factory=list)  # at the peak
    held_tensors: list[TensorInfo] = field(default_factory=list)  # the largest at the end
    card: CardMemory | None = None  # at the end; None on the CPU
    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"schema": WATCH_SCHEMA} | dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        return self.__rich__().text()

    def __rich__(self) -> Drawing:
        return Drawing(self._draw)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _draw(self, page: Page) -> None:
        steps = f" over {self.steps} step{'s' * (self.steps > 1)}" if self.steps else ""
        peak = format_size(self.peak.peak_allocated_bytes)
        page.paragraph((f"Peak {peak} on {self.device}{steps}", "bold"), (" (measured)", "dim"), indent=0)
        held = sorted(self.held_by_category.items(), key=lambda item: -item[1])
        parts = ", ".join(f"{words.category_name(name)} {format_size(size)}" for name, size in held)
        total = format_size(sum(self.held_by_category.values()))
        page.paragraph(f"Still held at the end: {total}" + (f" ({parts})." if parts else "."))
        draw_findings(page, self.findings, "measured")
        if self.card is not None:
            _draw_card(page, self.card)
        if self.peak.peak_allocated_bytes:
            draw_categories(page, [("", self.peak)], reserved=self.card is not None)
        draw_timelines(page, [("", self.peak)])
        draw_tensors(page, "Largest tensors at the peak", "measured", self.largest_tensors)
        draw_tensors(page, "Largest tensors still held, besides the model's", "measured", self.held_tensors)
        draw_list(page, "Assumptions", self.assumptions)


def _draw_card(page: Page, card: CardMemory) -> None:
    others = sorted(card.other_processes, key=lambda pid: -card.other_processes[pid])
    pids = "pid " + ", ".join(map(str, others[:3])) + (" and more" if len(others) > 3 else "")
    parts = [
        ("live tensors", card.live_tensor_bytes, "torch.cuda.memory_allocated()"),
        ("fragmented", card.fragmented_bytes, "free, but between live tensors"),
        ("cached and free", card.cached_bytes, "empty_cache() would give it back"),
        ("context", card.context_bytes, "this process's kernels and libraries"),
        ("other processes", card.other_process_bytes, pids if others else ""),
        ("driver", card.driver_bytes, "set aside on every card"),
        (
            "unexplained",
            card.unexplained_bytes,
            f"{abs(card.unexplained_bytes) / max(1, card.used_bytes):.1%}",
        ),
    ]
    rows: list[list[Cell]] = [
        [name, "unknown" if size is None else format_size(size), (remark, "dim")]
        for name, size, remark in parts
    ]
    remark = f"of {format_size(card.total_bytes)}"
    if card.driver_bytes:
        remark += f"; nvidia-smi omits the driver: {format_size(card.used_bytes - card.driver_bytes)}"
    rows.append([("in use", "bold"), (format_size(card.used_bytes), "bold"), (remark, "dim")])
    page.heading("The card at the end", f"measured through {card.source}")
    page.table(rows, "<><")
    for note in card.notes:
        page.paragraph((note, "dim"))
