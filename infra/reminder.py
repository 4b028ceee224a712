"""The last line of every `pulumi destroy`: what still bills, by this machine's leases. It asks no cloud."""

import sys
from functools import partial

from gpubench.infra.rental import store


def main() -> None:
    warn = partial(print, file=sys.stderr)
    if stacks := sorted(store.billing_stacks(warn)):
        warn(
            f"Warning: not destroyed, and still billing: {', '.join(stacks)}. See `fab status`; `fab down` ends yours."
        )


if __name__ == "__main__":
    main()
