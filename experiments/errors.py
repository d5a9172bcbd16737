class UserError(ValueError):
    """A problem that the user can fix. The command prints it as one line."""
