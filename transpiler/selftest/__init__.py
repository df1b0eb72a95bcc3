"""`transpiler selftest`: tries the devices and their links against one process."""
