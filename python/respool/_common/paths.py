"""Where the package is."""

import os

# Frames of files under it are respool's own, and not the model's.
PACKAGE_ROOT = os.path.dirname(os.path.dirname(__file__))
