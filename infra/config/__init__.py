"""Stack settings, the card catalogue, and the names of stacks and pods."""
