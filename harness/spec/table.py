"""What the tables of a manifest share."""

from typing import Annotated

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1, max_length=100)]
Line = Annotated[str, Meta(min_length=1)]


class Table(Struct, forbid_unknown_fields=True):
    pass
