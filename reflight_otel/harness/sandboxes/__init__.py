"""Where an attempt runs. To add a sandbox, subclass `base.Sandbox` and list it in `table.py`."""
