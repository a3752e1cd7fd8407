"""What both sides share: how a packet is encoded, and what rests on Flower's internals."""
