"""What a round does. `plain` and `secure` are the two flows, and the rest are their pieces."""
