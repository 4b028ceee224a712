"""The desk's end on the pod. It travels in the bundle and runs before any library is there: standard library only."""
