# docs/deploying.md has the commands. The two secrets come from .env in this folder, and have no default.
name: playhead

x-logging: &logging
  driver: local
  options:
    max-size: 10m
    max-file: "3"

services:
  playhead:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      PLAYHEAD_TOKEN: ${PLAYHEAD_TOKEN:?set it in docker/.env, for instance from openssl rand -hex 24}
      PLAYHEAD_STORE_URL: http://playhead@clickhouse:8123/playhead
      PLAYHEAD_STORE_PASSWORD: ${CLICKHOUSE_PASSWORD:?set it in docker/.env, for instance from openssl rand -hex 24}
      PLAYHEAD_STORE_KEEP_DAYS: ${PLAYHEAD_STORE_KEEP_DAYS:-}
    env_file:
      - path: playhead.env # the keys that api_key_env names, and OTEL_*
        required: false
    command: [serve, --host, 0.0.0.0, --config, /settings/playhead.toml]
    ports:
      - ${PLAYHEAD_BIND:-127.0.0.1}:7410:7410
      - ${PLAYHEAD_BIND:-127.0.0.1}:7411:7411
    volumes:
      - journal:/data
      - ./settings:/settings:ro
    depends_on:
      - clickhouse # it need not be healthy: calls wait in the journal
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 65536
    stop_grace_period: 60s # grace_seconds, and then time to store the journal
    restart: unless-stopped
    logging: *logging

  clickhouse:
    image: clickhouse/clickhouse-server:26.8.34.13
    environment:
      CLICKHOUSE_DB: playhead
      CLICKHOUSE_USER: playhead
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?set it in docker/.env, for instance from openssl rand -hex 24}
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./clickhouse.xml:/etc/clickhouse-server/config.d/playhead.xml:ro
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 15s
      timeout: 5s
      start_period: 60s
    ulimits:
      nofile: 262144
    stop_grace_period: 60s
    restart: unless-stopped
    logging: *logging

volumes:
  journal:
  clickhouse:
