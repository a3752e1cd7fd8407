"""Everything that knows Flower's messages, apart from the public modules."""
