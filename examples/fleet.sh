#!/usr/bin/env bash
# Starts a fleet on loopback: Valkey, one vision, two prefill and two decode workers, and smg.
#
#   examples/fleet.sh [FLAGS]  FLAGS go to each `finback serve`. Ctrl-C stops everything.
#
# PORT     the router's, 30000 by default. The others take the next seven.
# FINBACK  the program, instead of ./run
set -euo pipefail

root=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/..
finback=${FINBACK:-$root/run}
port=${PORT:-30000}
flags=(--model "$root/tests/data/tiny" --served-model-name tiny --device cpu --threads 1)
(($# == 0)) || flags=("$@")

fail() {
    echo "fleet: $1" >&2
    exit 1
}

url() {
    echo "http://127.0.0.1:$((port + $1))"
}

listens() {
    (: <>"/dev/tcp/127.0.0.1/$((port + $1))") 2>/dev/null
}

# start OFFSET COMMAND...: runs a server, and waits until it has taken that port.
start() {
    ! listens "$1" || fail "port $((port + $1)) is in use; set PORT"
    "${@:2}" &
    until listens "$1"; do
        kill -0 $! 2>/dev/null || fail "$2 did not start"
        sleep 0.1
    done
}

# start_worker OFFSET FLAGS...
start_worker() {
    start "$1" "$finback" serve "${flags[@]}" --port $((port + $1)) \
        --kv-store "valkey://127.0.0.1:$((port + 2))" "${@:2}"
}

stop() {
    jobs -p | xargs -r kill 2>/dev/null || true
    wait
}

valkey=$(command -v valkey-server || command -v redis-server) || fail "install valkey-server"
command -v smg >/dev/null || fail "the router is missing: pip install smg==1.13.0"
trap stop EXIT

start 2 "$valkey" --bind 127.0.0.1 --port $((port + 2)) --save "" --loglevel warning \
    --maxmemory 4gb --maxmemory-policy allkeys-lru
start_worker 3 --role vision
for offset in 4 5; do
    start_worker $offset --role prefill --vision-workers "$(url 3)"
    start_worker $((offset + 2)) --role decode --vision-workers "$(url 3)"
done
start 0 smg launch --host 127.0.0.1 --port "$port" --log-level warn \
    --prometheus-host 127.0.0.1 --prometheus-port $((port + 1)) --disable-tokenizer-autoload \
    --pd-disaggregation --prefill "$(url 4)" --prefill "$(url 5)" \
    --decode "$(url 6)" --decode "$(url 7)" \
    --prefill-policy cache_aware --decode-policy power_of_two \
    --worker-startup-check-interval 1 --health-check-interval-secs 5 --disable-circuit-breaker

echo "fleet: the router is at $(url 0), and $(url 0)/readiness says when it has workers" >&2
wait
