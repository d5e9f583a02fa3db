"""What one request may ask for. The limits on schemas are the library's, in `forerun.structured.checks`."""

MAX_BODY_BYTES = 8_000_000
MAX_CONTAINERS = 60_000  # JSON objects and arrays in a body
MAX_STRINGS = 400_000  # keys among them
MAX_VALUES = 1_000_000  # enough for as many token ids as the longest context has
MAX_SILENT_SECONDS = 30  # for a whole header, within a body, and for a client to take more of its answer
MIN_BYTES_PER_SECOND = 1000  # of a body, after those first seconds
MAX_SHUTDOWN_SECONDS = 60  # systemd kills after 90, and the corpus is still to be saved
MAX_PREPARING_SECONDS = 1.3  # of processor time, after which a request's schemas and patterns are given up
MIN_COMPILING_SECONDS = 0.5  # that those have, however long its prompt took
MAX_CHOICES = 128
MAX_PROMPTS = 256
MAX_PROMPTS_BYTES = 1_000_000  # of several prompts together
MAX_CHOICE_TOKENS = 2**24  # each choice has a copy of its prompt
MAX_MESSAGES = 10_000
MAX_CALLS = 5000  # in all of them
MAX_TEMPLATE_VALUES = 100_000  # in all that a template gets
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
MAX_TOOLS = 256  # that the model may call
MAX_TOOL_VALUES = 25_000  # in their schemas together
MAX_DEFERRED_TOOLS = 10_000  # that it may search among
MAX_SALT_CHARACTERS = 1000
MAX_STORED_BYTES = 64_000_000  # of all the responses that are kept for `previous_response_id`, as JSON
UPSTREAM_LISTING_SECONDS = 3  # after which a list of models has only our own
UPSTREAM_SILENT_SECONDS = 600  # it may first load a model, and then send nothing until a reply is whole
MAX_LOADING_SECONDS = 900  # in the router, since other models wait for their turn
