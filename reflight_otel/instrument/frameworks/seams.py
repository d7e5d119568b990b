"""The list of frameworks. A new one needs a file with an `install()`, and a row here."""

from reflight_otel.instrument.frameworks import (
    anthropic_runner,
    gemini_functions,
    langchain_output,
    langchain_tools,
    langgraph_effects,
    openai_agents,
    pydantic_ai_toolsets,
)

_FRAMEWORKS = (
    anthropic_runner,
    gemini_functions,
    langchain_output,
    langchain_tools,
    langgraph_effects,
    openai_agents,
    pydantic_ai_toolsets,
)


def install() -> None:
    for framework in _FRAMEWORKS:
        framework.install()
