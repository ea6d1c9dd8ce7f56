"""How lowering says no."""


class Refusal(Exception):
    """The group cannot be one kernel. The message says why, in a user's terms."""
