"""What the compiler knows of ops."""
