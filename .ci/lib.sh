# Shared by the scripts beside it, which source it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

crates=(tower-outbound-core tower-outbound-connect tower-outbound-pool tower-route-limit tower-route-breaker tower-route-rate tower-deadline tower-idempotent-retry tower-pool-metrics tower-outbound)
target=${CARGO_TARGET_DIR:-$PWD/target}
scratch=$(mktemp -d)
started=()
cleanup() {
  kill "${started[@]}" $(cat "$scratch"/*.pid 2>/dev/null) 2>/dev/null || true
  wait
  rm -rf "$scratch"
}
trap cleanup EXIT

# Installs the Debian packages that are missing, without starting their services.
need() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  local policy=/usr/sbin/policy-rc.d own_policy= status=0
  [ -e $policy ] || { own_policy=1 && printf '#!/bin/sh\nexit 101\n' >$policy && chmod +x $policy; }
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null || status=$?
  [ -z "$own_policy" ] || rm $policy
  return $status
}

# Runs a command in the background until the script ends.
start() {
  "$@" >>"$scratch/log" 2>&1 &
  started+=($!)
}

# Repeats a command until it succeeds, for about a minute at most.
eventually() {
  for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done
  echo "never succeeded: $*" >&2
  tail -n 30 "$scratch/log" >&2
  return 1
}

fetch() { curl --silent --noproxy '*' --max-time 10 "$@"; }
