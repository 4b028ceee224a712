"""What the packs igneum-v1, igneum-v15 and hourly share. See docs/suites/igneum.md."""
