"""Admission policies. All have the interface of `base.Policy`."""
