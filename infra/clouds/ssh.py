"""`ssh`: the pod is a folder on a box that the user already has. Ending it touches nothing else there."""

import shlex

from gpubench.errors import GpubenchError
from gpubench.infra.clouds.base import Address, CloudError, Offer, Pod, PodSpec
from gpubench.infra.clouds.free import Free
from gpubench.infra.config.settings import parse_host
from gpubench.infra.remote import ssh

# A pid outlives its process in a file, and may be a stranger's by now: ours name the folder or work inside it.
_END_JOBS = """
for job in jobs/*/; do
  [ -e "$job/rc" ] && continue
  pid=$(cat "$job/pid" 2>/dev/null) || continue
  case "$(ps -ww -o args= -p "$pid" 2>/dev/null) $(readlink "/proc/$pid/cwd")" in
    *"$tag"*) kill -s TERM -- "-$pid" || continue
      for _ in 1 2 3 4 5; do [ -e "$job/rc" ] || ! kill -0 "$pid" || sleep 1; done
      kill -s KILL -- "-$pid" ;;
  esac
done 2>/dev/null
"""


class Box(Free):
    name = "ssh"

    def create(self, offer: Offer, spec: PodSpec) -> Pod:
        self._run(f"umask 077 && mkdir -p {self._folder} && touch {self._folder}/ready")
        self.marker.write_text(spec.name)
        return self.describe(spec.name)

    def describe(self, name: str) -> Pod:
        user, host, port = parse_host(self.lease.settings.host or "")
        return self.pod(name, Address(host, port or 22, user or ""))

    def terminate(self, pod_id: str) -> None:
        """Nothing bills here, so a box that is switched off must not make `destroy` fail."""
        place = f"{self.lease.settings.host}:.gpubench-pod/{self.lease.tag}"
        script = f"tag={shlex.quote(self.lease.tag)}; cd {self._folder} 2>/dev/null || exit 0\n{_END_JOBS}"
        if not self.attempt().drained:
            script += 'if [ "$(ls runs 2>/dev/null)" ]; then echo kept; exit; fi\n'
        try:
            if "kept" in self._run(f'{script}cd .. && rm -rf "$tag" && {{ rmdir "$PWD" 2>/dev/null; true; }}').split():
                self.lease.note(f"Runs that could not be copied were kept in {place}.")
        except CloudError as error:
            self.lease.note(f"{place} was left as it is. {error}")
        self.marker.unlink(missing_ok=True)

    @property
    def _folder(self) -> str:
        return f'"$HOME"/.gpubench-pod/{shlex.quote(self.lease.tag)}'

    def _run(self, script: str) -> str:
        try:
            with ssh.connect(self.lease.login(self.attempt())) as connection:
                code, text = ssh.run(connection, script)
        except GpubenchError as error:
            raise CloudError(f"{self.lease.settings.host}: {error}") from None
        if code:
            raise CloudError(f"A command on {self.lease.settings.host} failed: {text.strip()!r:.300}")
        return text
