"""What the project's `pulumi` runs after a `destroy`, under the name that project folders have for it."""

import sys

from gpubench.infra.pulumi.after_destroy import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
