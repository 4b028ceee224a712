import sys

from gpubench.bench.action.steps import main

sys.exit(main(sys.argv[1]))
