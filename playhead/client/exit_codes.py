"""Exit codes in the one form in which they are recorded."""


def as_in_a_shell(returncode: int) -> int:
    """After signal N, `subprocess` gives -N, and a shell 128 + N."""
    return returncode if returncode >= 0 else 128 - returncode
