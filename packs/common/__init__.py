"""Code that several packs share. It has no pack.toml, so it is no pack."""
