"""Share values out along an axis of the mesh."""
