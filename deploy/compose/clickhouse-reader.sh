#!/bin/sh
# ClickHouse's image runs this once, on an empty volume.
set -eu
sed "s/choose a password/$(cat /run/secrets/clickhouse-reader-password)/" /etc/laggard/reader.sql |
    clickhouse-client --multiquery --user "$CLICKHOUSE_USER" --password "$(cat "$CLICKHOUSE_PASSWORD_FILE")"
