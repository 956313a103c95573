"""Steps and runs from exchanges and events. Pure: it knows no socket, file or clock."""
