"""One decoder, its parts, and the families that configure it."""
