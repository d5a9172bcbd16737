class UserError(Exception):
    """A problem that the user can fix. It is printed without a traceback."""
