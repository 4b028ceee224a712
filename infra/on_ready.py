"""`python -m gpubench.infra.on_ready STACK COMMAND`: run the stack's `onReady` on its pod."""

import os
import sys

from gpubench.errors import GpubenchError
from gpubench.infra import rentals

if __name__ == "__main__":
    try:
        os.execvp("ssh", rentals.find(sys.argv[1]).ssh_command(sys.argv[2]))
    except (GpubenchError, OSError) as error:
        sys.exit(str(error))
