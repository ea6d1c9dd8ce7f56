"""A fusion and the signature of a call, to a concrete graph."""
