"""Device-local operations. Each kernel's folder has its dispatch and gradient, an `xla` reference, and GPU backends."""
