"""End-to-end tests. docs/testing.md describes the fixtures and the environment variables."""
