"""Which tools change something, and so must neither run again unasked nor change their order."""

from playhead.schemas.config import Rules

# The shell and edit tools of Claude Code, Codex, Gemini CLI, OpenCode, Cline, Cursor and OpenHands, and the providers'.
_CODING_TOOLS = frozenset(
    {"bash", "powershell", "shell", "shell_command", "local_shell", "exec_command", "write_stdin", "unified_exec"}
    | {"run_shell_command", "execute_bash", "execute_command", "run_terminal_cmd", "terminal", "execute_ipython_cell"}
    | {"edit", "multiedit", "write", "notebookedit", "apply_patch", "patch", "replace", "write_file", "edit_file"}
    | {"write_to_file", "replace_in_file", "apply_diff", "search_replace", "delete_file", "file_editor"}
    | {"str_replace_editor", "str_replace_based_edit_tool", "str_replace", "create_file", "move_file"}
    | {"run_command", "run_shell", "run_in_terminal", "insert_edit_into_file", "replace_string_in_file"}
)


def has_side_effects(name: str, rules: Rules) -> bool:
    """By the tool's setting. With none, a coding agent's shell and edit tools have them."""
    setting = rules.tool(name).side_effects
    if setting is not None:
        return setting
    return name.lower().rpartition("__")[2] in _CODING_TOOLS  # an MCP tool is named as in mcp__files__write_file
