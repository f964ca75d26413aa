"""Models that keep state from one call to the next, in attributes or in an argument that they hand back."""
