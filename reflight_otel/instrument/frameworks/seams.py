"""The list of frameworks. A new one needs a file with an `install()`, and a row here."""

from importlib import import_module

_FRAMEWORKS = (
    "anthropic_runner",
    "gemini_functions",
    "langchain_output",
    "langchain_tools",
    "langgraph_effects",
    "openai_agents",
    "pydantic_ai_toolsets",
)


def install() -> None:
    for name in _FRAMEWORKS:
        import_module(f"{__package__}.{name}").install()
