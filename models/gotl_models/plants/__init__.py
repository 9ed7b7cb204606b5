"""One step of a plant with its controller. The plant file itself is read by `gotl.plants`."""

RUNAWAY_MSE = 1000.0
"""A loop with more is lost, by the mark that suits the paper's plants."""
