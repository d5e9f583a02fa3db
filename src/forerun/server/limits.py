"""What one request may ask for. The limits on schemas are the library's, in `forerun.structured.checks`."""

MAX_BODY_BYTES = 8_000_000
MAX_SILENT_SECONDS = 30  # within a body; a stalled client would hold up a shutdown
MAX_CHOICES = 128
MAX_PROMPTS = 256
MAX_MESSAGES = 10_000
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
MAX_TOOLS = 256
MAX_SALT_CHARACTERS = 1000
MAX_STORED_BYTES = 64_000_000  # of all the responses that are kept for `previous_response_id`, as JSON
