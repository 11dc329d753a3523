"""What a model remembers of the checkpoint that its weights were read from."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Origin:
    """Attributes:
    digest: Of a little of each tensor that was read.
    places: For each weight's path, the family's `Stored` that this checkpoint uses.
    """

    digest: str
    places: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
