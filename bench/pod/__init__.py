"""The client's agent on the pod. It runs before any library is there: standard library only."""
