"""Pickles of compiled modules may name the backend by this path."""

from minifuser.tracing.dynamo.backend import backend

__all__ = ["backend"]
