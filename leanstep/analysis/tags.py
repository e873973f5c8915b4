"""What a tensor has to do with the rows of the batch. If nothing, it has no tag."""

from dataclasses import dataclass

from leanstep.core.reasons import Code
from leanstep.runtime.normalisers import Count, Site
from leanstep.runtime.splitting import Divisor


@dataclass(frozen=True)
class Rows:
    """Each position along `axis` depends on one row only."""

    axis: int
    run: int | None = 1  # how many neighbours along the axis share a row; None if that is not known
    positions: bool = False  # it holds row numbers, not data
    ragged: bool = False  # its length depends on the data
    doubt: str = ""  # an operator on the way was not understood


@dataclass(frozen=True)
class Total:
    """Sums over the rows, each divided by something, and added up."""

    divisors: frozenset[Divisor]
    count: Count | None = None  # set while it is a bare sum, which can serve as a denominator
    scaled: bool = False  # the count has been multiplied by a constant
    constant: bool = False  # a term that no row affects has been added
    ragged: bool = False
    doubt: str = ""


@dataclass(frozen=True)
class Mixed:
    """Depends on several rows at once, in a way that micro-batches cannot add up to."""

    reason: str
    certain: bool = True  # False: one row was picked out, and may yet be put back in its place
    code: Code = Code.OTHER
    agrees: bool = False  # where it is the same for every micro-batch, it is that for the whole batch


@dataclass(frozen=True, kw_only=True)
class Quotient(Mixed):
    """Divided by a count before the sum over rows. It is mixed, unless only linear steps lead to that sum."""

    denominator: Total
    has_rows: bool  # False for the bare reciprocal


@dataclass(frozen=True, kw_only=True)
class Picked(Mixed):
    """Depends on one row that Python has picked out, or is a sum of such terms."""

    rows: frozenset[int]
    certain: bool = False
    is_divided: bool = False  # by the number of rows


Tag = Rows | Total | Mixed
NOTHING: frozenset[Divisor] = frozenset({"nothing"})
ROWS: frozenset[Divisor] = frozenset({"rows"})


def counted_at(site: Site | None, doubt: str = "") -> Tag:
    if site is None:
        return Mixed("the loss divides by a count that cannot be read while it runs")
    return Total(frozenset({Count(site)}), doubt=doubt)
