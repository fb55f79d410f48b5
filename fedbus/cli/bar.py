"""The live bar. What is printed while it shows scrolls by above it."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column


class Bar:
    def __init__(self, name: str, rounds: int) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn(
                "{task.fields[detail]}", markup=False, table_column=Column(ratio=1, no_wrap=True)
            ),
            console=Console(highlight=False, markup=False, emoji=False),
            refresh_per_second=5,
            transient=True,
            expand=True,
        )
        self._task = self._progress.add_task(name[:20], total=rounds, detail="")

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def show(self, committed: int, detail: str) -> None:
        self._progress.update(self._task, completed=committed, detail=detail)
