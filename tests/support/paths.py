"""Where the tests find the project's files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SHARED = ROOT.parent / "shared"
"""Other people's data sets and configs. A test that reads one skips where the folder is absent."""
