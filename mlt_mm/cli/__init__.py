"""The commands, one per module. Each parses its arguments, calls the library and prints the result."""

import sys

from ..utils.environment import find_import_error, find_numpy_error

# Checked at import, because each command imports the mm stack before its `main` can catch an error.
if _error := find_import_error() or find_numpy_error():
    sys.exit(f"error: {_error}")
