"""What we change in Paddle, so that fleet scripts run as they are. `patches` lists it all."""
