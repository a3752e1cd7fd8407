"""The server side, shared by both strategies. It imports no torch."""
