"""The suites, prompts and test files that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds them under shipped/; a checkout holds the one copy at its root.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

FIXTURES = _ROOT / "fixtures"
BENCH_CASES = _ROOT / "bench_cases"
