"""The Mosaic matmul that the experts and the dense matrices share on Hopper, and how it unpacks weights."""
