# One engine and all of Laggard on one host. Run ./make-secrets.sh first; the manual is docs/deploy/README.md.
name: laggard

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-agent-image: &agent-image
  build: {context: ../.., dockerfile: agent/Dockerfile}

services:
  vllm:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment:
      PYTHONPATH: /laggard/recorder
      LAGGARD_SOCKET: /laggard/agent.sock
      VLLM_NO_USAGE_STATS: "1"
      DO_NOT_TRACK: "1"
      HF_HUB_DISABLE_TELEMETRY: "1"
    volumes:
      - hand-over:/laggard:ro
      - models:/root/.cache
    ports: ["127.0.0.1:8000:8000"]
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    # For the order alone: the engine starts after the hand-over, and stops before the agent.
    depends_on:
      recorder: {condition: service_completed_successfully, required: false}
      agent: {condition: service_started, required: false}
    stop_grace_period: 30s
    restart: unless-stopped

  recorder:
    <<: [*confined, *agent-image]
    command: [recorder, /laggard/recorder]
    volumes: ["hand-over:/laggard"]
    network_mode: none

  agent:
    <<: [*confined, *agent-image]
    command:
      - agent
      - --collector=http://collector:4318
      - --write-token-file=/run/secrets/write-token
      - --replica=vllm
      - --own-gpus
    # To sample the engine's processes. In one shared namespace, the end of its owner would kill the other container.
    pid: host
    volumes:
      - hand-over:/laggard
      - spool:/var/lib/laggard
    secrets: [write-token]
    deploy:
      resources:
        limits: {memory: 1g}
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]
    depends_on:
      collector: {condition: service_started, required: false}
    stop_grace_period: 20s
    restart: unless-stopped

  collector:
    <<: *confined
    build: {context: ../.., dockerfile: collector/Dockerfile}
    # Keeps the password out of `ps` and `docker inspect`.
    entrypoint:
      - sh
      - -c
      - LAGGARD_CLICKHOUSE="http://laggard:$$(cat /run/secrets/clickhouse-password)@clickhouse:8123/laggard" exec "$$@"
      - sh
      - laggard
    command:
      - collector
      - --evaluate
      - --write-token-file=/run/secrets/write-token
      - --read-token-file=/run/secrets/read-token
      - --dashboard-url=http://127.0.0.1:8501
    volumes: ["alerts:/var/lib/laggard"]
    secrets: [write-token, read-token, clickhouse-password]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    # Not for its health, which the engine would then wait for. Until it answers, the collector is restarted.
    depends_on:
      clickhouse: {condition: service_started, required: false}
    stop_grace_period: 30s
    restart: unless-stopped

  dashboard:
    <<: *confined
    build: {context: ../.., dockerfile: dashboard/Dockerfile}
    command:
      - dashboard
      - --collector=http://collector:4318
      - --read-token-file=/run/secrets/read-token
    secrets: [read-token]
    ports: ["127.0.0.1:8501:8501"]
    restart: unless-stopped

  clickhouse:
    image: clickhouse/clickhouse-server:26.11
    environment:
      CLICKHOUSE_DB: laggard
      CLICKHOUSE_USER: laggard
      CLICKHOUSE_PASSWORD_FILE: /run/secrets/clickhouse-password
      CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT: "1"
    volumes:
      - store:/var/lib/clickhouse
      - ./clickhouse.xml:/etc/clickhouse-server/config.d/laggard.xml:ro
      - ./clickhouse-reader.sh:/docker-entrypoint-initdb.d/reader.sh:ro
      - ../../grafana/clickhouse/reader.sql:/etc/laggard/reader.sql:ro
    secrets: [clickhouse-password, clickhouse-reader-password]
    ulimits:
      nofile: 262144
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.2.3
    # The image reads secrets from files only for variables that begin with GF_.
    entrypoint: [sh, -c, 'CLICKHOUSE_PASSWORD="$$(cat /run/secrets/clickhouse-reader-password)" exec /run.sh']
    environment:
      CLICKHOUSE_HOST: clickhouse
      GF_PLUGINS_PREINSTALL_SYNC: grafana-clickhouse-datasource
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_SECURITY_SECRET_KEY__FILE: /run/secrets/grafana-key
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    volumes:
      - grafana:/var/lib/grafana
      - ../../grafana/clickhouse/provisioning:/etc/grafana/provisioning:ro
      - ../../grafana/clickhouse/dashboards:/etc/grafana/laggard/clickhouse/dashboards:ro
    secrets: [grafana-password, grafana-key, clickhouse-reader-password]
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  alerts:
  grafana:
  hand-over:
  models:
  spool:
  store:

secrets:
  write-token: {file: secrets/write-token}
  read-token: {file: secrets/read-token}
  clickhouse-password: {file: secrets/clickhouse-password}
  clickhouse-reader-password: {file: secrets/clickhouse-reader-password}
  grafana-password: {file: secrets/grafana-password}
  grafana-key: {file: secrets/grafana-key}
