"""Block drafters, which guess several positions in one pass: DFlash, DSpark and DFlash 2."""
