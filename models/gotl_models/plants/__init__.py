"""One step of a plant with its controller. The plant file itself is read by `gotl.plants`."""
