"""The devices' side of the engine: building a step's inputs, compiling its programs, and launching them."""
