"""At the desk: tasks, the bundle, reading results, tables and charts."""
