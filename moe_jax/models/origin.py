"""What a model remembers of the checkpoint that its weights were read from."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Origin:
    """The identity of the checkpoint that a model's weights came from, and where it kept each of them.

    Attributes:
        digest: A hash of the tensors that were read.
        sampled_digest: A hash of their first bytes, which training checkpoints store as `base`.
        places: For each weight's path, the family's `Stored` that this checkpoint uses.
        hub_id: The checkpoint's id, if it came from the hub.
    """

    digest: str
    sampled_digest: str
    places: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    hub_id: str | None = None
