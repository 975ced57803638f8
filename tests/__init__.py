"""End-to-end tests. docs/testing.md describes the fixtures and the environment variables."""

import os

# NumPy's idle threads spin, and would take the cores from the programs under test.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
