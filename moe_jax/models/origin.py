"""What a model remembers of the checkpoint that its weights were read from."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Origin:
    """Attributes:
    digest: Of the tensors that were read.
    sampled_digest: The same as release 0.2.0 took it, which is what its runs have stored.
    places: For each weight's path, the family's `Stored` that this checkpoint uses.
    hub_id: The checkpoint's, if it came from the hub.
    """

    digest: str
    sampled_digest: str
    places: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    hub_id: str | None = None
