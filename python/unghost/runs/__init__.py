"""Every prompt on every image of a dataset, into a folder that survives being interrupted."""
