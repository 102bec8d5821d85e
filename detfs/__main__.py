"""`python -m detfs` is the `detfs` command."""

import sys

from detfs.cli.main import main

sys.exit(main())
