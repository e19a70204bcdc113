# gisagent, Prometheus and Grafana. Choose one profile, then open http://localhost:3000.
#   docker compose -f deploy/container/compose.yaml --profile gpu up
#   docker compose -f deploy/container/compose.yaml --profile simulated up
name: gisagent

x-gisagent: &gisagent
  build:
    context: ../..
    dockerfile: deploy/container/Dockerfile
    # IMAGE_TARGET=torch adds torch's matrix products to run-stress and bench.
    target: ${IMAGE_TARGET:-core}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test:
      - CMD
      # The dcgm image has no "python".
      - python3
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9490/health", timeout=5)
    interval: 30s

x-simulated: &simulated
  <<: *gisagent
  profiles: [simulated]
  init: true
  tmpfs: [/tmp, "/var/lib/gisagent:uid=65532,gid=65532"]
  volumes: ["./simulated:/simulated:ro"]

x-prometheus: &prometheus
  image: prom/prometheus:v3.5.0
  restart: unless-stopped
  ports: ["127.0.0.1:9090:9090"]

services:
  gisagent:
    <<: *gisagent
    profiles: [gpu]
    # The driver gives the host's PIDs. Without this, no process has a job or a container.
    pid: host
    # The host's name, not the container's, which changes.
    uts: host
    ports: ["127.0.0.1:9490:9490"]
    tmpfs: [/tmp]
    volumes: ["state:/var/lib/gisagent"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}

  prometheus:
    <<: *prometheus
    profiles: [gpu]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  server:
    <<: *simulated
    entrypoint: [sh, -c, "python /simulated/jobs.py & exec gisagent serve"]
    environment:
      GISAGENT_SIMULATE_NODE: server
      GISAGENT_NODE_NAME: server
      GISAGENT_EXPOSE_NAMES: "true"

  workstation:
    <<: *simulated
    environment: {GISAGENT_SIMULATE_NODE: workstation, GISAGENT_NODE_NAME: workstation}

  mig:
    <<: *simulated
    environment: {GISAGENT_SIMULATE_NODE: mig, GISAGENT_NODE_NAME: mig}

  faulty:
    <<: *simulated
    environment: {GISAGENT_SIMULATE_NODE: /simulated/faulty-node.yaml, GISAGENT_NODE_NAME: faulty}

  # Its own store, so that simulated readings never mix with real ones.
  prometheus-simulated:
    <<: *prometheus
    profiles: [simulated]
    networks:
      default:
        aliases: [prometheus]
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - ./simulated/targets.yml:/etc/prometheus/targets.yml:ro

  grafana:
    image: grafana/grafana:12.3.1
    profiles: [gpu, simulated]
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gisagent/gisagent-fleet.json
    volumes:
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/dashboards:/etc/grafana/dashboards/gisagent:ro
      - grafana:/var/lib/grafana

volumes:
  state:
  prometheus:
  grafana:
