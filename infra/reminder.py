"""The last line of every `pulumi destroy`: what still bills, by this machine's leases. It asks no cloud."""

import sys
from functools import partial

from gpubench.infra import leases


def main() -> None:
    warn = partial(print, file=sys.stderr)
    if stacks := sorted(leases.billing_stacks(warn)):
        warn(
            f"Warning: not destroyed, and still billing: {', '.join(stacks)}. See `fab status`; `fab down` ends yours."
        )


if __name__ == "__main__":
    main()
