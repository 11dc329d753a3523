"""The paged KV cache. Only `pages` touches a device."""
