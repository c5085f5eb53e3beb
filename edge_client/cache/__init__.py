"""The files of served models that a device keeps on its disk."""
