"""The server: finishes the models that devices start."""
