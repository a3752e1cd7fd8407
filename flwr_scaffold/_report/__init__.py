"""What ``flwr-scaffold report`` prints and draws."""
