"""The plant file, the plants that ship with gotl, and their controllers."""
