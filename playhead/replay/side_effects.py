"""Which tools change something, and so must neither run again unasked nor change their order."""

from playhead.schemas.config import Rules

# The shell and edit tools of Claude Code, Codex, Gemini CLI, OpenCode, Cline, Cursor and OpenHands, and the providers'.
_CODING_TOOLS = frozenset(
    {"bash", "powershell", "shell", "shell_command", "local_shell", "exec_command", "write_stdin", "unified_exec"}
    | {"run_shell_command", "execute_bash", "execute_command", "run_terminal_cmd", "terminal", "execute_ipython_cell"}
    | {"edit", "multiedit", "write", "notebookedit", "apply_patch", "patch", "replace", "write_file", "edit_file"}
    | {"write_to_file", "replace_in_file", "apply_diff", "search_replace", "delete_file", "file_editor"}
    | {"str_replace_editor", "str_replace_based_edit_tool"}
)


def has_side_effects(name: str, rules: Rules) -> bool:
    """By the tool's setting. With none, a coding agent's shell and edit tools have them."""
    setting = rules.tool(name).side_effects
    return name.lower() in _CODING_TOOLS if setting is None else setting
