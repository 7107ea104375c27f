"""Suite file -> validated settings -> cells."""

from pytest_specdec.suite.cells import Cell
from pytest_specdec.suite.files import load_suite, parse_suite
from pytest_specdec.suite.grid import cells_of
from pytest_specdec.suite.schema import Suite

__all__ = ["Cell", "Suite", "cells_of", "load_suite", "parse_suite"]
