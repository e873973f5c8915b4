"""Lines of styled text that fit the terminal, whatever its width and encoding."""

import io
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.text import Text

WIDEST, NARROWEST = 100, 40
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:[KMGT]iB|B|ms|s)\b)")
_GLUE = "\ue000"  # stands in for a space while wrapping: rich breaks at no-break spaces too
Cell = str | tuple[str, str]  # text, or text and style


class _Uncropped(Segment):
    """Claims no width, so that rich neither wraps nor cuts it."""

    @property
    def cell_length(self) -> int:
        return 0


class Page:
    """Nothing given to it is read as markup, and no escape sequence reaches the terminal."""

    def __init__(self, console: Console, width: int, encoding: str) -> None:
        self.width = max(NARROWEST, min(width, WIDEST))
        self.unicode = encoding.lower().startswith("utf")
        self.lines: list[Text] = []
        self._console, self._encoding = console, encoding

    def _clean(self, text: str) -> str:
        text = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def _text(self, *cells: Cell) -> Text:
        pairs = ((cell, "") if isinstance(cell, str) else cell for cell in cells)
        return Text.assemble(*((self._clean(text), style) for text, style in pairs))

    def line(self, *cells: Cell) -> None:
        """One line, however long."""
        text = self._text(*cells)
        text.rstrip()
        self.lines.append(text)

    def heading(self, title: str, note: str = "") -> None:
        self.line()
        self.paragraph((title, "bold"), (f" ({note})" if note else "", "dim"), indent=0)

    def paragraph(self, *cells: Cell, indent: int = 2, lead: Sequence[Cell] = ()) -> None:
        """Wrapped text. `lead` starts the first line, and the others hang under its end."""
        start = self._text(" " * indent, *lead)
        if start.cell_len > self.width * 0.6:
            self.line(" " * indent, *lead)
            start = Text(" " * (indent + 4))
        body = self._text(*cells)
        body.plain = _SPACE_BEFORE_UNIT.sub(_GLUE, body.plain)
        for line in body.wrap(self._console, self.width - start.cell_len, overflow="fold"):
            line.plain = line.plain.replace(_GLUE, " ")
            joined = start + line
            joined.rstrip()
            self.lines.append(joined)
            start = Text(" " * start.cell_len)

    def aligned(self, rows: Sequence[Sequence[Cell]], alignment: str) -> list[list[Cell]]:
        """Pad cells into columns. `alignment` has "<" or ">" for each."""
        pairs = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
        pairs = [[(self._clean(text), style) for text, style in row] for row in pairs]
        widths = [
            max((cell_len(row[column][0]) for row in pairs if column < len(row)), default=0)
            for column in range(len(alignment))
        ]
        padded: list[list[Cell]] = [[] for _ in rows]
        for cells, row in zip(padded, pairs, strict=True):
            for (text, style), width, side in zip(row, widths, alignment, strict=False):
                gap = " " * (width - cell_len(text))
                cells += [(text, style), gap] if side == "<" else [gap, (text, style)]
                cells.append("  " if width else "")
        return padded

    def table(self, rows: Sequence[Sequence[Cell]], alignment: str) -> None:
        for cells in self.aligned(rows, alignment):
            self.line("  ", *cells)

    def bar(self, part: float, whole: float, width: int) -> str:
        cells = width * max(0.0, part) / whole if whole else 0
        if not self.unicode:
            return "#" * round(cells)
        full, eighths = divmod(round(cells * 8), 8)
        return "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()


class Drawing:
    """A rich renderable, drawn once the console's width and encoding are known."""

    def __init__(self, draw: Callable[[Page], None]) -> None:
        self._draw = draw

    def _lines(self, console: Console, width: int, encoding: str) -> list[Text]:
        page = Page(console, width, encoding)
        self._draw(page)
        return page.lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for line in self._lines(console, options.max_width, options.encoding):
            for text, style, _ in line.render(console):
                yield _Uncropped(text, style)
            yield Segment.line()

    def text(self, width: int | None = None, encoding: str | None = None) -> str:
        """Without colour. The defaults suit standard output, where it is most likely going."""
        width = width or shutil.get_terminal_size().columns
        encoding = encoding or getattr(sys.stdout, "encoding", None) or "utf-8"
        return "\n".join(line.plain for line in self._lines(Console(file=io.StringIO()), width, encoding))
