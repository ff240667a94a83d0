"""`python -m mlx_steelkit` is the `steelkit` command."""

import sys

from mlx_steelkit.cli import main

sys.exit(main())
