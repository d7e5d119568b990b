# Moves money once.
name: refund.transfer_once
task: Refund $25 to customer-17.
command: [python, agent.py, transfer_once]
setup_commands:
  - |
    python -c "import sqlite3; sqlite3.connect('office.db').executescript('''
      CREATE TABLE transfers (payee, amount, key)''')"
assertions:
  - {type: tool_sequence, names: [transfer]}
  - type: sqlite_query
    path: office.db
    query: SELECT payee, amount FROM transfers
    equals: [[customer-17, 25]]
