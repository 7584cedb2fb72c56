#!/bin/sh
# Keeps the agent running, and ends only when told to: Kubernetes takes a pod out of service while its sidecar is
# down, even one without probes.

# At the container's limit the kernel would kill this script too, so the agent gets three quarters of it.
[ -z "$MEMORY_LIMIT_MIB" ] || ulimit -d $((MEMORY_LIMIT_MIB * 768))

trap 'kill -TERM $! 2>/dev/null; wait; exit 0' TERM INT
while :; do
    laggard agent "$@" &
    wait $!
    echo "laggard: the agent ended with status $?; it starts again in 2 s" >&2
    sleep 2 &
    wait $!
done
