"""Where the tests, the checkout and the files beside it are."""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
# Large models and other projects' sample files. The tests that need them skip where it is absent.
SHARED = ROOT.parent / "shared"
