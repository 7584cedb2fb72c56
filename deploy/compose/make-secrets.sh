#!/bin/sh
# Writes each secret that compose.yaml needs and secrets/ lacks.
set -eu
folder=$(dirname "$0")/secrets
mkdir -p "$folder"
# Compose mounts each file as it is, for another user to read, so it is the folder that keeps them private.
chmod 700 "$folder"
for name in write-token read-token clickhouse-password clickhouse-reader-password grafana-password grafana-key; do
    [ -s "$folder/$name" ] || od -An -vtx1 -N24 /dev/urandom | tr -d ' \n' > "$folder/$name"
    chmod 644 "$folder/$name"
done
echo "The dashboard's password is in $folder/read-token, and that of Grafana's admin in $folder/grafana-password."
