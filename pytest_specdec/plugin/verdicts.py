"""Verdicts as pytest outcomes."""

from typing import NoReturn

import pytest

from pytest_specdec.jobs.verdicts import CellVerdicts, Ending, EndsTests, GateVerdicts
from pytest_specdec.shell import inert


def fail(reason: str) -> NoReturn:
    pytest.fail(inert(reason), pytrace=False)


class _UnderPytest(EndsTests):
    def end_test(self, how: Ending, reason: str) -> NoReturn:
        if how == "inconclusive" and self.strict:
            fail(f"{reason} (--specdec-strict)")
        if how == "fail":
            fail(reason)
        if how == "skip":
            pytest.skip(inert(reason))
        pytest.xfail(inert(reason))


class CellFixture(CellVerdicts, _UnderPytest):
    pass


class GateFixture(GateVerdicts, _UnderPytest):
    pass
