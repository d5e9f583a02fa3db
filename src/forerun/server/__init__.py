"""The OpenAI-compatible server. It is reached through `forerun serve`, and exports nothing."""
