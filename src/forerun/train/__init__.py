"""`forerun train`: the target writes text, and a head learns to draft from its hidden states."""
