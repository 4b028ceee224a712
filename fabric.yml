# Fabric would read ~/.ssh/config before any task, and stop at a line that it does not know, even for `fab down`.
load_ssh_configs: false
