"""The Pulumi program, the provider, and driving the CLI."""
