"""Runs fusions: the executor, its launch plans, and the shortcut for a repeated call."""
