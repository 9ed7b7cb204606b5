"""How the numbers of an `x` may be rounded for the link: floats, logarithms and codebook symbols."""
