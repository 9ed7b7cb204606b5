"""Few-bit codebooks for finite tasks: the ABSA paper, its rivals, and a search that beats them."""
