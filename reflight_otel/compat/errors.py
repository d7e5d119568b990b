"""The exceptions that only the session API has."""


class ReplayedToolError(Exception):
    """A tool's failure in one of Reflight's own recordings, whose class could not be found."""


class UnknownTool(Exception):
    """`execute` was given a name that the session has no function for."""
