"""`gotl bench links`: gotl beside Mosquitto and Zenoh on slow, lossy and changing links."""
