"""What commands print. Results go to standard output, and progress to standard error."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

Report = dict[str, Any]

# Output that is piped, or pasted into a bug report, is never cut to a screen's width.
_UNBOUNDED = 10_000
_SPEEDUP_WIDTH = 40
_EIGHTHS = " ▏▎▍▌▋▊▉█"


class Bar(NamedTuple):
    """A table's cell that charts a share of `width` characters."""

    share: float
    width: int
    colour: str

    def drawn(self, ascii_only: bool) -> Text:
        whole, rest = divmod(round(8 * self.share * self.width), 8)
        text = "#" * (whole + (rest >= 4)) if ascii_only else "█" * whole + _EIGHTHS[rest].strip()
        return Text(text.ljust(self.width), self.colour, justify="left", no_wrap=True)


class Terminal:
    """`quiet` leaves standard output to the caller's JSON. No text is read as markup."""

    def __init__(self, quiet: bool) -> None:
        plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
        self._out = Console(quiet=quiet, **plain)
        self._err = Console(stderr=True, **plain)
        if not self._out.is_terminal:
            self._out.width = _UNBOUNDED

    def say(self, text: str = "") -> None:
        self._out.print(_printable(text), soft_wrap=True)

    def note(self, text: str) -> None:
        self._err.print(_printable(text), soft_wrap=True)

    def fields(self, values: Mapping[str, object]) -> None:
        """A line for each value that is not None, after its name."""
        width = max(map(len, values))
        for name, value in values.items():
            if value is not None:
                self.say(f"{name:{width}}  {value}")

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[object]], numeric: bool = False
    ) -> None:
        """With `numeric`, the columns after the first are set to the right, except for bars."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for at, title in enumerate(header):
            table.add_column(title, overflow="fold", justify="right" if numeric and at else "left")
        ascii_only = self._out.options.ascii_only
        for row in rows:
            cells = (x.drawn(ascii_only) if isinstance(x, Bar) else _printable(str(x)) for x in row)
            table.add_row(*cells)
            for column, cell in zip(table.columns, row, strict=False):
                if isinstance(cell, Bar):
                    column.justify = "left"
        with self._out.capture() as captured:
            self._out.print(table)
        self._out.out("\n".join(line.rstrip() for line in captured.get().splitlines()))

    def speedups(self, bars: Sequence[tuple[str, float, str]]) -> None:
        """Charts each name, speed-up and colour under a bar for stock."""
        bars = [("stock", 1.0, "default"), *bars]
        most = max(speedup for _, speedup, _ in bars)
        self.table(
            ("", "speed beside stock's", ""),
            ((name, Bar(x / most, _SPEEDUP_WIDTH, colour), f"{x:.2f}") for name, x, colour in bars),
        )

    @contextlib.contextmanager
    def progress(self, title: str, total: int) -> Iterator[Callable[[str], None]]:
        """Yields a function to call as each step starts: a bar on a terminal, lines in a log."""
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
        )
        live = self._err.is_terminal
        with Progress(
            *columns,
            TimeElapsedColumn(),
            console=self._err,
            transient=True,
            disable=not live,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(title, total=total)
            started = 0

            def step(what: str) -> None:
                nonlocal started
                bar.update(task, completed=started, description=f"{title}: {_printable(what)}")
                started += 1
                if not live:
                    self.note(f"[{started}/{total}] {title}: {what}")

            yield step


def _printable(text: str) -> str:
    """A model's answer or a file's name must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
