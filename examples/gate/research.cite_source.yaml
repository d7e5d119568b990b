# Searches, and writes a file.
name: research.cite_source
task: Write the library's opening hours to answer.md, with their source.
command: [python, agent.py, cite_source]
setup_files:
  - {path: web/library.txt, content: "Opening hours: 9 to 17. Source: library.example/hours"}
assertions:
  - {type: tool_sequence, names: [search, write_file]}
  - {type: file_contains, path: answer.md, value: library.example/hours}
