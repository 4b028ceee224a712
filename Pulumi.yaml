name: gpubench
description: One rented GPU per stack, with a budget and a deadline
runtime:
  name: python
  options:
    toolchain: pip # newer CLIs would take uv or Poetry from a lock file in any folder above
    virtualenv: .venv
main: infra/
stackConfigDir: stacks
# Outside the checkout, so that `git clean` cannot lose track of a pod. PULUMI_BACKEND_URL overrides it.
backend:
  url: file://~/.gpubench/state?create_dir=true
plugins:
  providers:
    - name: gpubench
      path: .venv/bin
