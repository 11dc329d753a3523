"""Progress bars, always on stderr."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def progress_bar(description: str, total: int, shown: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that advances the bar by one. Only terminals and notebooks get a bar."""
    console = Console(stderr=True)
    if not shown or not (console.is_terminal or console.is_jupyter):
        yield lambda: None
        return
    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    ]
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)


def track[T](items: Sequence[T], description: str, shown: bool) -> Iterator[T]:
    with progress_bar(description, len(items), shown) as advance:
        for item in items:
            yield item
            advance()
