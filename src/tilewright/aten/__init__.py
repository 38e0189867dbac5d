"""The ATen operators that we serve. Importing this package fills the registry."""

from tilewright.imports import import_submodules

import_submodules(__name__)
