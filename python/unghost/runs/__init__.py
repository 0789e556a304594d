"""Runs and audits: a job on every image of a dataset, into a folder that survives a kill."""
