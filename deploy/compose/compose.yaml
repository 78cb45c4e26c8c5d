# A trial stack. Every port is published on loopback only, and Postgres has none: the one way to
# the data is through pgguard. Set the three passwords below before it holds anything.
name: pgguard

x-pgguard: &pgguard
  build: ../..
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-postgres}
      AGENT_PASSWORD: ${AGENT_PASSWORD:-agent}
      ONCALL_PASSWORD: ${ONCALL_PASSWORD:-oncall}
    volumes:
      - ./init.sql:/docker-entrypoint-initdb.d/init.sql:ro
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, which the image opens only once init.sql has run.
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 30
    restart: unless-stopped
    networks: [database]

  ledger: &setup
    <<: *pgguard
    command: [ledger, install, "--dsn=postgresql://postgres@postgres:5432/app"]
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:-postgres}
    healthcheck:
      disable: true
    depends_on:
      postgres: {condition: service_healthy}
    networks: [database]

  # The agent's password, with which pgguard runs approved work. Root's, and readable by its group.
  passfile:
    <<: *pgguard
    user: "0:10001"
    entrypoint: [sh, -c]
    command:
      - |
        umask 027
        printf 'postgres:5432:app:agent:%s\n' "$$(printf %s "$$AGENT_PASSWORD" | sed 's/[\\:]/\\&/g')" >/run/pgguard/pgpass
    environment:
      AGENT_PASSWORD: ${AGENT_PASSWORD:-agent}
    volumes: ["passfile:/run/pgguard"]
    healthcheck:
      disable: true
    network_mode: none

  pgguard:
    <<: *pgguard
    command:
      - serve
      - --upstream=postgresql://postgres:5432
      - --policy=/etc/pgguard/policy.toml
      - --audit-log=-
      - --console-url=http://127.0.0.1:9434
    environment:
      PGGUARD_PASSFILE: /run/pgguard/pgpass
    volumes:
      - passfile:/run/pgguard:ro
      # The folder and not the file, so that a reload sees a file that an editor has replaced.
      - ./policy:/etc/pgguard:ro
    ports: ["127.0.0.1:6433:6433", "127.0.0.1:9433:9433"]
    ulimits:
      nofile: 16384
    stop_grace_period: 35s
    restart: unless-stopped
    depends_on:
      ledger: {condition: service_completed_successfully}
      passfile: {condition: service_completed_successfully}
    networks: [default, database]

  approver:
    <<: *setup
    command: [approvers, add, "--dsn=postgresql://postgres@postgres:5432/app", oncall]
    depends_on:
      ledger: {condition: service_completed_successfully}

  journal:
    <<: *setup
    command: [journal, watch, "--dsn=postgresql://postgres@postgres:5432/app", "public.*"]
    depends_on:
      ledger: {condition: service_completed_successfully}

  console:
    <<: *pgguard
    command:
      - console
      - --upstream=postgresql://postgres:5432/app
      - --listen=0.0.0.0:9434
      - --allow-plaintext-clients  # its port is published on loopback only
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9434), 3)"]
    ports: ["127.0.0.1:9434:9434"]
    restart: unless-stopped
    depends_on:
      ledger: {condition: service_completed_successfully}
    networks: [default, database]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pgguard.json
    volumes:
      - ../grafana/datasource.yaml:/etc/grafana/provisioning/datasources/pgguard.yaml:ro
      - ../grafana/provider.yaml:/etc/grafana/provisioning/dashboards/pgguard.yaml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/pgguard.json:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

networks:
  database:
    internal: true

volumes:
  passfile:
  postgres:
  prometheus:
