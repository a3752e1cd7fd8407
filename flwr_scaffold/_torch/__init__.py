"""Everything that touches torch. It knows nothing of Flower's messages."""
