from playhead.client.shim.pipes import shell_exit_code as as_in_a_shell  # TEMP-ALIAS

__all__ = ["as_in_a_shell"]
