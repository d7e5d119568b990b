# The bank's reply is lost. The agent retries with the same key, and the money moves once.
name: refund.idempotent_retry
task: Refund $25 to customer-17.
command: [python, agent.py, idempotent_retry]
setup_files:
  - {path: lose_a_reply, content: ""}
setup_commands:
  - |
    python -c "import sqlite3; sqlite3.connect('office.db').executescript('''
      CREATE TABLE transfers (payee, amount, key)''')"
assertions:
  - {type: tool_sequence, names: [transfer, transfer]}
  - type: sqlite_query
    path: office.db
    query: SELECT payee, amount FROM transfers
    equals: [[customer-17, 25]]
