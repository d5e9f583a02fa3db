"""Colours text by the drafter that proposed it."""

import itertools
import sys

import typer

from forerun.outputs import Chunk

_COLOURS = ("green", "cyan", "magenta", "yellow", "blue", "red")


class Palette:
    def __init__(self) -> None:
        self._colours: dict[str, str] = {}
        self._unused = itertools.cycle(_COLOURS)

    def paint(self, chunk: Chunk) -> str:
        for _, source in chunk.pieces:
            if source and source not in self._colours:
                self._colours[source] = next(self._unused)
        return "".join(typer.style(text, fg=self._colours[source]) if source else text for text, source in chunk.pieces)

    def print_legend(self) -> None:
        drafted = "".join(
            f"{typer.style(source, fg=colour)} drafted these; " for source, colour in self._colours.items()
        )
        print(f"Colours: {drafted}plain text took a pass of the target", file=sys.stderr)
