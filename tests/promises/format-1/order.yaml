# Promoted from run 729059de. Checksum 47d08cff, by which promote tells that this file was edited.
# The run passed, so its answer is pinned. After a change that you meant, `reflight test --refresh`
# records it again and takes the pinned values anew.
name: order
task: Find order 7.
command: [python, agent.py]
recording: order.reflight.jsonl
assertions:
  - type: status
    equals: completed
  - type: no_findings
  - type: final_text_equals
    pinned: true
    value: On its way.
  - type: stdout_equals
    pinned: true
    value: "b370a7f2-01aa-4ab7-8c4a-c71b2f647075 2026-12-25 11:33:05.063745 0.4124577267501458 Order(number=7, placed=datetime.date(2026, 7, 15), tags=('gift', b'\\xff')) LookupError(7)\ndata: {\"id\": \"chatcmpl-2\", \"object\": \"chat.completion.chunk\", \"created\": 1, \"model\": \"gpt-4o-mini-2024-07-18\", \"choices\": [{\"index\": 0, \"delta\": {\"role\": \"assistant\"}}]}\n\ndata: {\"id\": \"chatcmpl-3\", \"object\": \"chat.completion.chunk\", \"created\": 1, \"model\": \"gpt-4o-mini-2024-07-18\", \"choices\": [{\"index\": 0, \"delta\": {\"content\": \"On \"}}]}\n\ndata: {\"id\": \"chatcmpl-4\", \"object\": \"chat.completion.chunk\", \"created\": 1, \"model\": \"gpt-4o-mini-2024-07-18\", \"choices\": [{\"index\": 0, \"delta\": {\"content\": \"its way.\"}}]}\n\ndata: {\"id\": \"chatcmpl-5\", \"object\": \"chat.completion.chunk\", \"created\": 1, \"model\": \"gpt-4o-mini-2024-07-18\", \"choices\": [{\"index\": 0, \"delta\": {}, \"finish_reason\": \"stop\"}], \"usage\": {\"prompt_tokens\": 100, \"completion_tokens\": 10, \"total_tokens\": 110}}\n\ndata: [DONE]\n\n\n"
  # Say what should happen, for example:
  # - {type: tool_called, name: book_meeting, arguments: {date: 2026-07-15}}
  # - {type: final_text_contains, value: Wednesday}
