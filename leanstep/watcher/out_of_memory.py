"""Say why an allocation failed."""

import re
from collections.abc import Mapping

from leanstep.backends.nvml import CardMemory
from leanstep.core.figures import Finding
from leanstep.reporting.words import category_name
from leanstep.units import format_size, parse_size

_REQUEST = re.compile(r"tried to allocate (\d[\d.]* (?:bytes|[KMG]iB))", re.IGNORECASE)
_NOTABLE_WASTE = 0.1  # with less, the next request would fail too, and the tensors are the cause
_OFFLOAD = "A smaller batch will do little. `leanstep plan` on this script says what offloading saves."
_REMEDIES = {
    "activations": "Activations saved for backward are most of it. Recomputing or splitting the batch "
    "shrinks them: `leanstep plan` on this script says how far. In evaluation, use torch.no_grad().",
    "optimizer_state": _OFFLOAD,
    "parameters": _OFFLOAD,
    "unattributed": "Most of it was allocated before the watch began. Start the watch earlier to see where.",
}


def explain(
    message: str,
    place: str,
    held: Mapping[str, int],
    card: CardMemory | None,
    limit: int | None,
    if_fragmented: str = "",
) -> Finding:
    """Name the cause of a failed allocation. `limit` is the most that torch may reserve, if it is capped."""
    request = parse_size(match[1]) if (match := _REQUEST.search(message)) else None
    largest = sorted(held.items(), key=lambda item: -item[1])[:3]
    parts = ", ".join(f"{category_name(name)} {format_size(size)}" for name, size in largest)
    facts = [] if request is None else [f"The request was for {format_size(request)}."]
    facts.append(f"Tensors held {format_size(sum(held.values()))}" + (f": {parts}." if parts else "."))
    cause = ""
    remedy = _REMEDIES.get(
        largest[0][0] if largest else "", "`leanstep plan` on this script says what would fit."
    )
    if request is not None and request > (sum(held.values()) if card is None else limit or card.total_bytes):
        cause = ": one tensor is too large"
        remedy = "Check the shapes on that line for a broadcast or a product of all pairs, or work in slices."
    if card is not None:
        free = card.total_bytes - card.used_bytes
        room = free if limit is None else max(0, min(free, limit - card.reserved_bytes))
        unused = card.fragmented_bytes + card.cached_bytes
        capped = "" if limit is None else f" under this process's cap of {format_size(limit)}"
        facts.append(
            f"{format_size(room)} was free{capped}, and {format_size(unused)} more in torch's cache."
        )
        others = card.other_process_bytes or 0
        if others:
            facts.append(f"Other processes held {format_size(others)}.")
        if request is not None and not cause:
            if room < request <= room + unused and unused > _NOTABLE_WASTE * card.reserved_bytes:
                cause = ": the memory is fragmented"
                remedy = f"No free block was large enough. {if_fragmented}"
            elif others and room == free < request <= room + others:
                cause = ": other processes hold the card"
                pids = ", ".join(map(str, card.other_processes))
                remedy = f"The request would have fitted without them (pid {pids})."
    return Finding("out_of_memory", f"Out of memory{place}{cause}", " ".join(facts), remedy)
