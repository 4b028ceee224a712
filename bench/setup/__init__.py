"""Project folders, the programs that they need, and the templates of `fab new`."""
