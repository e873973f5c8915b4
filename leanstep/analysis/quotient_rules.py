"""A masked mean that divides first and sums afterwards, as in `(losses * mask / mask.sum()).sum()`."""

from dataclasses import replace

from torch import Tensor

from leanstep.analysis.row_rules import RowRules, Use
from leanstep.analysis.tags import Mixed, Quotient, Rows, Tag, Total
from leanstep.analysis.total_rules import TotalRules, divided

_LINEAR = {"mul", "div", "neg", "sum", "mean", "dot", "clone", "_to_copy"}


class QuotientRules:
    def __init__(self, rows: RowRules, totals: TotalRules) -> None:
        self._rows, self._totals = rows, totals

    def apply(self, use: Use, inputs: list[Tensor], tags: dict[Tensor, Tag], output: Tensor) -> Tag | None:
        """None if the operator has nothing to do with such a mean."""
        quotients = [tensor for tensor in inputs if isinstance(tags.get(tensor), Quotient)]
        if not quotients:
            return self._begun(use, tags)
        tensor, divisor = quotients[0], use.named.get("other")
        quotient = tags[tensor]
        assert isinstance(quotient, Quotient)
        if use.op.is_view:
            return quotient
        linear = len(quotients) == 1 and use.name in _LINEAR and not use.named.get("rounding_mode")
        if not linear or (use.name == "div" and divisor is tensor) or self._totals.varies(divisor):
            return Mixed(quotient.reason)
        others = {other: tag for other, tag in tags.items() if other is not tensor}
        return self._continued(use, tensor, quotient, others, output) or Mixed(quotient.reason)

    def _begun(self, use: Use, tags: dict[Tensor, Tag]) -> Quotient | None:
        has_rows = use.name == "div" and isinstance(tags.get(use.named["self"]), Rows)
        if not (has_rows or use.name == "reciprocal") or use.named.get("rounding_mode"):
            return None
        divisor = use.named["other" if has_rows else "self"]
        total = (
            self._totals.tag(divisor) if isinstance(divisor, Tensor) and not divisor.requires_grad else None
        )
        if total is None or total.count is None:
            return None
        reason = use.mixes("feeds a statistic of the whole batch back into each row").reason
        # Views of it are not followed, so real data must confirm the split.
        doubt = use.mixes("divides by a count before the sum").reason
        return Quotient(reason, denominator=replace(total, doubt=doubt), has_rows=has_rows)

    def _continued(
        self, use: Use, tensor: Tensor, quotient: Quotient, others: dict[Tensor, Tag], output: Tensor
    ) -> Tag | None:
        rows = {other: tag for other, tag in others.items() if isinstance(tag, Rows)}
        if not quotient.has_rows:
            if not others:
                return quotient
            (tag,) = others.values()
            if use.name != "mul" or isinstance(tag, Mixed):
                return None
            return (
                replace(quotient, has_rows=True)
                if isinstance(tag, Rows)
                else divided(tag, quotient.denominator)
            )
        axes = self._rows.axes(tensor)
        if len(rows) < len(others) or len(axes) != 1:
            return None
        result = self._rows.apply(replace(use, rows=rows | {tensor: Rows(axes[0], None)}), output)
        if isinstance(result, Total):
            return divided(result, quotient.denominator)
        return quotient if isinstance(result, Rows) and not result.ragged else None
