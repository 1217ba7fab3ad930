"""What surrounds training: data in, policies out."""

import os

os.environ.setdefault("GOMP_SPINCOUNT", "30000")  # As the scripts do, but some tools import torch before them.
