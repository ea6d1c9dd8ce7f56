"""Reverse-mode differentiation: from a fusion to a forward that saves values, and a backward."""
