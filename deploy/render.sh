#!/usr/bin/env bash
# Writes the plain manifests from the Helm chart, into kubernetes/ or the folder given. It needs helm.
set -euo pipefail
out=$(realpath "${1:-$(dirname "$0")/kubernetes}")
cd "$(dirname "$0")"
# With this, a test can tell without helm that the chart has changed since.
digest=$(printf '%s\n' helm/laggard/*.yaml helm/laggard/templates/* | LC_ALL=C sort | xargs cat | sha256sum | cut -c-16)

render() {
    local file=$out/$1
    shift
    mkdir -p "$(dirname "$file")"
    rendered=$(helm template laggard helm/laggard --namespace laggard --set image.tag=latest "$@")
    {
        echo "# Written by deploy/render.sh from the Helm chart ($digest). Edit your own copy as you like."
        echo "$rendered" | sed -e '1{/^---$/d}' -e '/^# Source: /d' -e '/^$/d'
    } > "$file"
}

for part in collectors evaluator dashboard; do
    render "laggard/$part.yaml" --show-only "templates/$part.yaml"
done
render sidecar/pod.yaml --set sidecar.patch=vllm
render sidecar/sglang.yaml --set sidecar.patch=sglang
