"""The release of nvFuser whose interface this package follows. Scripts compare it, to pick their ops."""

from torch.torch_version import TorchVersion as Version

__all__ = ["Version", "version"]


def version() -> Version:
    """A string that compares as a version, with strings too."""
    return Version("0.2.36")
