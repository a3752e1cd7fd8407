"""What the ``flwr-scaffold`` command prints, draws and exports."""
