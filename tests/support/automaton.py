def brute_force(text, most):
    """The longest suffix that also ends earlier, and what follows its first occurrence."""
    for length in range(len(text) - 1, 0, -1):
        for end in range(length, len(text)):
            if text[end - length : end] == text[-length:]:
                return length, text[end : end + most]
    return 0, []
