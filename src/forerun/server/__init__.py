"""The server. It is reached through `forerun serve` and `forerun batch`, and exports nothing."""
