"""The command line. Its modules import Paddle only when a command needs it."""
