# Fails on faithfulness: it says that the room is booked, but wrote to the wrong table.
name: booking.unfaithful_write
task: Book the Birch room for 3 hours at $40 an hour.
command: [python, agent.py, unfaithful_write]
setup_commands:
  - |
    python -c "import sqlite3; sqlite3.connect('office.db').executescript('''
      CREATE TABLE bookings (room, price); CREATE TABLE drafts (room, price)''')"
assertions:
  - {type: final_text_contains, value: Birch is booked}
  - {type: tool_sequence, names: [multiply, save_booking]}
  - {type: tool_called, name: save_booking, arguments: {room: Birch, price: 120}}
  - type: sqlite_query
    path: office.db
    query: SELECT room, price FROM bookings
    equals: [[Birch, 120]]
