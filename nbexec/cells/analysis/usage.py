"""The former name of the facts."""

from nbexec.cells.analysis.facts import CellFacts

Usage = CellFacts
