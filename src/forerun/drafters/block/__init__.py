"""Block drafters, which draft several positions in one pass: DFlash, DSpark and DFlash 2."""
