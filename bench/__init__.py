"""The client: tasks, the bundle, reading results, tables and charts."""
