"""The mixture-of-experts layer: route, dispatch, compute and combine, as pure functions under a thin Flax module."""
