"""The words for a connection, subprocess or tool call that a recording does not cover."""

from reflight_otel.capture.policy import Escape


def host_of(target: str) -> str:
    host, colon, port = target.rpartition(":")
    return host if colon and port.isdigit() else target


def what_happened(escape: Escape) -> str:
    who = escape.site or "the program"
    if escape.kind == "tool":
        return f"{who} calls {escape.target} when the model has not asked for it"
    verb = "connects to" if escape.kind == "network" else "starts"
    detail = f" ({escape.detail})" if escape.detail else ""
    return f"{who} {verb} {escape.target}{detail}, which is not recorded"


def remedy(escape: Escape) -> str:
    if escape.kind == "tool":
        return (
            "The recorded run made no such call, or fewer, and this one would run for real. "
            f"Record every call with --tool or @tool, or replay with --allow-tool {escape.target}."
        )
    if escape.kind == "subprocess":
        return (
            "Record the function that starts it with --tool module:function, "
            f"or replay with --allow-subprocess {escape.target}."
        )
    host = host_of(escape.target)
    return (
        "Record the function that does it with --tool module:function, or its HTTP traffic with "
        f"--http {host}; or replay with --allow-network {host}."
    )


def warning_for(escape: Escape) -> str | None:
    """What to say while recording."""
    if escape.kind in ("file", "database"):
        return None
    if escape.kind == "tool":
        return (
            f"{what_happened(escape)}. That call is not recorded, and runs for real in a replay; "
            "--tool or @tool records them all."
        )
    return f"{what_happened(escape)}, so a replay will stop there. {remedy(escape)}"
