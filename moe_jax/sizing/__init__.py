"""Whether a model fits on GPUs that are not there: a quick estimate from shapes, and the compiler's own figures."""
