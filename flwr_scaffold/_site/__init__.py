"""A site's side of the protocol, and what it stores. It imports no torch."""
