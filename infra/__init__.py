"""Renting: the Pulumi program, the provider plugin, the clouds, prices and SSH to a pod."""
