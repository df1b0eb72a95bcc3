"""Finds what the tensor ranks can share out, by the rules of ops."""
