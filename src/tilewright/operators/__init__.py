"""Our own operators. Each is defined when its module is first imported."""

from tilewright.imports import import_submodules


def define_operators() -> None:
    import_submodules(__name__)
