"""Small networks that draft from the target's hidden states. Each file reads one method's checkpoints as a `Head`."""
