"""`gotl preview`: what gotl would do with a recording, beside the usual ways to send it."""
