"""Models, images and reference implementations that several test modules share."""

from pathlib import Path

# The labelled photos of docs/results.md. Tests that need them skip if they are not there.
SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
