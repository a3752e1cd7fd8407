"""What the server stores: the controls, and the checkpoint. Data alone, with no network."""
