# Fails on determinism: the report is always right, but it is reached by one of two paths.
name: report.flaky_plan
task: Write the total for 12 lamps at $30 to report.txt.
command: [python, agent.py, flaky_plan]
setup_files:
  - {path: web/lamps.txt, content: The price of a lamp is $30.}
assertions:
  - {type: tool_called, name: multiply, arguments: {a: 12, b: 30}}
  - {type: file_contains, path: report.txt, value: $360}
