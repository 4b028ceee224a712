#!/bin/bash
# shellcheck disable=SC2154
# A pod's start command: the watchdog, then SSH, the OpenCL ICD file and Python. It can be run again at any point.
# It never exits, because RunPod would restart the container and go on billing.
# `start.sh install` only installs the packages, for an image that bakes them in.
#
# It travels gzipped, without whole-line comments or indentation, and must fit Vast.ai's 4096 characters.
# infra/clouds/boot.py packs it and names its settings. Until its packages are in, it has bash and coreutils only.
#
# The cloud's module puts its own part in front, which sets:
#   key      the pod's own API key, sent as a bearer token
#   path     an address under $GPUBENCH_API that this key may GET, for the cloud's clock
#   end_pod  a function that asks the cloud, with `ask`, to end this pod; $asked counts its calls from 1
#   port     where sshd listens, if not on 22

have() { command -v "$1" >/dev/null; }
say() { echo "gpubench: $*"; }

install() {
  export DEBIAN_FRONTEND=noninteractive
  # A restart may have interrupted an earlier install.
  dpkg --configure -a
  # One broken source, such as the image vendor's own, must not stop the install.
  [ "$updated" ] || apt-get -qq update
  updated=1
  apt-get -qqy -o DPkg::Lock::Timeout=60 -o Acquire::Retries=3 --no-install-recommends install "$@" || updated=
}

have_ssh() { have sshd && have curl; }
get_ssh() { have_ssh || install openssh-server curl ca-certificates; have_ssh; }
have_python() { python3 -c 'import ensurepip,pip,venv' 2>/dev/null; }
get_python() { have_python || install python3-pip python3-venv; have_python; }

# Some container runtimes inject NVIDIA's OpenCL library without the file that announces it.
add_icd() {
  local library=libnvidia-opencl.so.1 folder=/etc/OpenCL/vendors
  if ldconfig -p | grep -q $library && ! grep -qrs $library $folder; then
    mkdir -p $folder && echo $library >$folder/nvidia.icd
  fi
}

# Tell the client after three failures, but keep trying: the watchdog may still need curl.
stage() {
  local tries=0
  say "$2"
  until $1; do
    ((++tries == 3)) && echo "$2 failed three times" >failed
    sleep "$tick"
  done
  rm -f failed
}

# The key goes through a pipe, so that no process list shows it.
http() {
  curl -sS -A gpubench -X "$2" -H @<([ "$1" ] && echo "Authorization: Bearer $1") "${@:3}"
}

# METHOD PATH [JSON] to the cloud. The stock image has openssl but no curl, and apt may never bring it.
call() {
  local host=${GPUBENCH_API#*//} json='Content-Type: application/json'
  http "$key" "$1" -im 10 -H "$json" ${3:+-d "$3"} "$GPUBENCH_API$2" 2>/dev/null && return
  [[ $GPUBENCH_API == https:* ]] || return
  local address=$host
  [[ $host == *:* ]] || address+=:443
  printf '%s\r\n' "$1 $2 HTTP/1.1" "Host: $host" "User-Agent: gpubench" "Authorization: Bearer $key" "$json" \
    "Content-Length: ${#3}" "Connection: close" "" "$3" |
    timeout 10 openssl s_client -quiet -verify_return_error -verify_hostname "${host%:*}" -connect "$address" 2>/dev/null
}

ask() { say "$1 $2: $(call "$@" | head -1)"; }

# No reply is believed: a pod that has really ended does not get to ask again.
end() {
  say "$1"
  ((++asked))
  end_pod
  # Clouds refuse deletes that are less than three seconds apart.
  sleep "$tick"
}

# Sets `used` to what the container's traffic has cost, and `burst` to the last tick's share, in milliseconds of rent.
# The kernel's counters start again with the container, so the sum is kept in a file.
meter() {
  local row total=0
  while read -ra row; do
    [ "${row[0]}" = lo ] || ((total += row[1] / 10 ** 6 * GPUBENCH_GB_DOWN_MS + row[9] / 10 ** 6 * GPUBENCH_GB_UP_MS))
  done < <(tail -n+3 /proc/net/dev | tr : ' ')
  ((total /= 1000, burst = total > counted ? total - counted : 0, counted = total, used += burst))
  ((burst)) && echo "$used" >traffic
}

# After a restart the pid may be another process's, but only the job has its stamp among its arguments.
running() { [ ! -e "jobs/$1/rc" ] && grep -qF "$1" "/proc/$(cat "jobs/$1/pid")/cmdline"; } 2>/dev/null

# An upload has only the record and the log's end, so it is the whole run only without files and with a short log.
whole() { [ ! "$(ls -A "runs/$run/files" 2>&-; find "runs/$run/log.txt" -size +8M)" ]; }

# Succeeds if ending the pod now would interrupt nobody and lose nothing.
idle() {
  local run safe=1 before=$logins
  logins=$(grep -lsxzF "HOME=$HOME" /proc/[0-9]*/environ | xargs -r grep -lsz ^SSH_CONNECTION=)
  # Only a login that lasts is use: the guard's brief visits must not keep a pod alive.
  [ "$before" ] && grep -qxF "$before" <<<"$logins" && touch active
  for run in runs/*/; do
    run=$(basename "$run")
    running "$run" && touch active
    [ -e "jobs/$run/home" ] || { [ -e "jobs/$run/uploaded" ] && whole; } || safe=
  done
  [ -e ready ] || [ -e failed ] || touch active
  [ "$safe" ] && [ ! "$logins" ] && ((GPUBENCH_IDLE_S && $(date +%s) - $(stat -c %Y active) > GPUBENCH_IDLE_S))
}

watchdog() {
  local deadline=$GPUBENCH_DEADLINE paid=$GPUBENCH_PAID_UNTIL skew reply moved now over
  used=$(grep -sEom1 '^[1-9][0-9]*' traffic)
  trap '' PIPE HUP
  while :; do
    # The deadline is by the cloud's clock; the host's may be wrong.
    if [ ! "$skew" ] && reply=$(call GET "$path" | grep -aim1 ^date:); then
      reply=$(date -d "${reply:5}" +%s) && skew=$((reply - $(date +%s)))
    fi
    # A half-written file leaves the last deadline standing.
    moved=$(grep -sEom1 '^[1-9][0-9]{9}( [1-9][0-9]{9})?\b' deadline) && deadline=${moved% *}
    [[ $moved == *' '* ]] && paid=${moved#* }
    ((deadline > GPUBENCH_HARD_LIMIT)) && deadline=$GPUBENCH_HARD_LIMIT
    now=$(($(date +%s) + skew))
    [ "$GPUBENCH_PAID_UNTIL" ] && meter
    # Ending takes a tick or two, during which the traffic goes on.
    ((over = (used + 2 * burst - GPUBENCH_ALLOWED_MS) / 1000))
    if ((now >= deadline)); then
      end "the deadline has come"
    elif ((over > 0 && now + over >= (paid > deadline ? paid : deadline))); then
      end "traffic has used up the budget"
    elif idle; then
      end "idle, with every result safe"
    fi
    sleep "$tick"
  done
}

# Only a 2xx has stored it: curl counts a redirect as success.
put() {
  local status
  status=$(http "$upload_key" PUT -gm 120 -o /dev/null -w '%{http_code}' -H Content-Type:text/plain \
    --data-binary @- "$upload_url/$1")
  [[ $status == 2* ]] || ! say "uploading $1 gave HTTP $status"
}

# Apart from the watchdog, so that a slow upload cannot delay the deadline.
uploader() {
  local run over state
  local -A sent
  while sleep "$tick"; do
    for run in runs/*/; do
      run=$(basename "$run")
      [ -e "jobs/$run/uploaded" ] && continue
      # Asked before reading, or the run's last lines could be missed.
      over=1
      running "$run" && over=
      state=$(stat -c %s%y "runs/$run/"{log.txt,run.json} 2>/dev/null) || continue
      # A run in progress is sent when it has changed, and at most every 20 seconds.
      [ ! "$over" ] && { [ "$state" = "${sent[$run]}" ] || ((SECONDS < next)); } && continue
      next=$((SECONDS + 20))
      if tail -c 8M "runs/$run/log.txt" | put "$run/log.txt" && put "$run/run.json" <"runs/$run/run.json" &&
        { [ ! "$over" ] || ! whole || put "$run/whole" <<<1; } && basename -a runs/*/ | put index.txt; then
        sent[$run]=$state
        [ "$over" ] && touch "jobs/$run/uploaded"
      else
        # Bandwidth is billed too.
        for _ in {1..9}; do sleep "$tick"; done
      fi
    done
  done
}

# Again and again, because a host's agent may rewrite the file.
let_in() {
  grep -qsxF "$public_key" "$keys" || printf '\n%s\n' "$public_key" >>"$keys"
  chown "$UID" ~/.ssh "$keys"
  chmod go-w ~ ~/.ssh "$keys"
  sleep 20
}

# Our own settings and host key: an image's may forbid root, or be shared by everyone who pulls it.
serve_ssh() {
  mkdir -p /run/sshd 2>/dev/null
  [ -s host_key.pub ] || { rm -f host_key; ssh-keygen -qt ed25519 -N '' -f host_key; }
  "$(command -v sshd)" -Def /dev/null -h "$PWD/host_key" -p "${port:-22}" -o LogLevel=ERROR -o PidFile=none \
    -o "AuthorizedKeysFile=$keys" -o StrictModes=no -o AuthenticationMethods=publickey -o 'Subsystem=sftp internal-sftp'
}

forever() { while :; do ($1); sleep "$tick"; done; }

PATH+=:/usr/sbin:/sbin
if [ "$1" = install ]; then
  get_ssh && get_python
  exit
fi

shopt -s nullglob
trap exit TERM
# SSH logins get root's own home, whatever the image says.
export HOME=~root
tick=2
keys=$HOME/.ssh/authorized_keys
{ read -r public_key; read -r upload_url; read -r upload_key; } < <(
  for part in "${!GPUBENCH_TEXT_@}"; do echo "${!part}"; done | base64 -d
)

# Nothing here may exit: on a full disk the deadline must still hold.
mkdir -p ~/.ssh ~/.gpubench-pod/"$GPUBENCH_TAG"
# shellcheck disable=SC2164
cd ~/.gpubench-pod/"$GPUBENCH_TAG"
rm -f ready failed
touch active
exec > >(tee -a start.log) 2>&1 </dev/null
[ "$GPUBENCH_DEADLINE" ] && forever watchdog &

public_key=${public_key:-$PUBLIC_KEY}
forever let_in &
stage get_ssh "installing SSH"
forever serve_ssh &
[ "$upload_url" ] && forever uploader &

add_icd
stage get_python "installing Python"
# SSH commands do not inherit the container's environment. Not %q: sh cannot read all that it writes.
for name in PATH LD_LIBRARY_PATH "${!CUDA_@}" "${!ROCM_@}" "${!OCL_@}"; do
  [ "${!name}" ] && echo "export $name='${!name//\'/\'\\\'\'}'"
done >env.sh
touch active ready
say ready
while :; do
  sleep 3600 &
  wait $!
done
