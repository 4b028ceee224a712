import sys

from gpubench.harness.cli import main

sys.exit(main())
