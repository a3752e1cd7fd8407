"""The correction inside a Keras optimiser. Only `flwr_scaffold.keras` imports it."""
