"""`forerun image`: transformers' autoregressive image models, decoded by the same engine as text."""
