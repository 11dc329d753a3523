"""The arguments of tool calls that are not JSON, and the pieces of the grammars that hold calls to their schemas."""
