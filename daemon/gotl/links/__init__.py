"""Links carry frames between a sensor and its receiver."""
