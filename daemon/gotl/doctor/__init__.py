"""The checks behind `gotl doctor`."""
