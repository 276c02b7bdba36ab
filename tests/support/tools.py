"""A tool for multi-turn GRPO, and a parser that makes a random model call it."""

TOOL_RESULT = "the tool's own words"


def look_up() -> str:
    """Look."""
    return TOOL_RESULT


def parse_response(tokenizer, ids, **_):
    """A random model writes no tool call, so half of its turns are read as one."""
    message = {"role": "assistant", "content": "text"}
    if ids and ids[0] % 2:
        message["tool_calls"] = [{"type": "function", "function": {"name": "look_up", "arguments": {}}}]
    return message
